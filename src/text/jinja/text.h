#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "text/jinja/arena.h"
#include "text/marked_text.h"

namespace stretto::jinja {

// A view of a string that knows which of its bytes are untrusted. Offsets are in bytes.
class Text {
 public:
  static constexpr size_t kNotFound = std::string_view::npos;

  Text() = default;

  // These two do not copy: `bytes` must outlive the rendering, or be appended to another text at once.
  explicit Text(std::string_view bytes) : bytes_(bytes) {}
  static Text untrusted(Arena& arena, std::string_view bytes);

  static Text copy(Arena& arena, std::string_view bytes);

  std::string_view view() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }
  bool is_untrusted(size_t offset) const { return marks_ != nullptr && marks_[offset] != 0; }
  MarkedText to_marked_text() const;

  Text slice(size_t begin, size_t end) const;
  Text from(size_t begin) const { return slice(begin, size()); }

  // Amortized linear in what is added. Copies of this view keep their contents.
  void append(Arena& arena, const Text& more);
  void append(Arena& arena, std::string_view more, bool untrusted = false);

  size_t count_characters(Arena& arena) const;

  // Of the character with that index, which counts from the end if negative; nullopt beyond either end.
  std::optional<size_t> offset_of(Arena& arena, int64_t index) const;

  size_t find(Arena& arena, std::string_view needle, size_t begin = 0) const;
  size_t find_last(Arena& arena, std::string_view needle) const;

 private:
  // A buffer holds `capacity` bytes of text and then as many marks.
  struct Buffer {
    Room<char> room;
    size_t capacity;
  };

  // Adds `more` and returns its marks, which the caller fills.
  char* extend(Arena& arena, std::string_view more);
  void copy_marks(char* to) const;

  std::string_view bytes_;
  const char* marks_ = nullptr;  // One for each byte, or null if all are trusted.
  Buffer* buffer_ = nullptr;
};

}  // namespace stretto::jinja
