// Files and standard input as people have them: UTF-8 or UTF-16, with or without a byte-order mark, any line ends.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace stretto::cli {

inline constexpr std::string_view kStandardInput = "-";

// Of a prompt, an image or one line of a batch.
inline constexpr size_t kMaxInputBytes = size_t{256} << 20;

// Whether reading standard input would return at once.
bool input_is_waiting();

class Input {
 public:
  explicit Input(std::string_view path);
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;
  ~Input();

  std::string read_bytes();

  // The lines joined by line feeds, without the last line's end.
  std::string read_text();

  // The next line in UTF-8, without its end. Nothing at the end of the input, or if none has come within `timeout`.
  std::optional<std::string> read_line(std::chrono::milliseconds timeout);

  bool exhausted() const { return ended_ && line_start_ == buffer_.size(); }
  int64_t line_number() const { return line_number_; }

 private:
  bool fill(std::chrono::milliseconds timeout);
  std::optional<std::string> take_line();
  void check_size(size_t bytes) const;

  std::string name_;
  int descriptor_ = 0;
  bool ended_ = false;
  std::string buffer_;
  size_t line_start_ = 0;  // In buffer_, as is the next.
  size_t scanned_ = 0;
  std::optional<std::string_view> utf16_mark_;  // Empty for UTF-8; unset before the first bytes.
  bool after_return_ = false;
  int64_t line_number_ = 0;
};

}  // namespace stretto::cli
