#include "text/jinja/text.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "text/jinja/unicode.h"

namespace stretto::jinja {

Text Text::untrusted(Arena& arena, std::string_view bytes) {
  Text text(bytes);
  if (bytes.empty()) return text;
  text.marks_ = static_cast<char*>(std::memset(arena.allocate(bytes.size(), 1), 1, bytes.size()));
  return text;
}

Text Text::copy(Arena& arena, std::string_view bytes) {
  Text text;
  text.append(arena, bytes);
  return text;
}

MarkedText Text::to_marked_text() const {
  MarkedText result{std::string(bytes_), {}};
  for (size_t at = 0; at < size(); ++at) {
    if (!is_untrusted(at)) continue;
    if (at == 0 || !is_untrusted(at - 1)) result.untrusted.push_back({at, at});
    ++result.untrusted.back().end;
  }
  return result;
}

Text Text::slice(size_t begin, size_t end) const {
  Text part = *this;
  part.bytes_ = bytes_.substr(begin, std::max(begin, end) - begin);
  if (marks_ != nullptr) part.marks_ += begin;
  return part;
}

void Text::append(Arena& arena, const Text& more) {
  const Text added = more;  // It may be this very view.
  if (!added.empty()) added.copy_marks(extend(arena, added.bytes_));
}

void Text::append(Arena& arena, std::string_view more, bool untrusted) {
  if (!more.empty()) std::memset(extend(arena, more), untrusted, more.size());
}

char* Text::extend(Arena& arena, std::string_view more) {
  const size_t total = size() + more.size();
  if (total > arena.limits().text_bytes) {
    reject("a string or the output is longer than the limit of {}", format_bytes(arena.limits().text_bytes));
  }
  arena.spend_bytes(more.size());
  if (buffer_ == nullptr || !buffer_->room.fits(bytes_.data() + size(), more.size())) {
    const size_t capacity = total + total / 2 + 16;
    char* data = static_cast<char*>(arena.allocate(2 * capacity, 1));
    std::ranges::copy(bytes_, data);
    copy_marks(data + capacity);
    buffer_ = arena.make<Buffer>(Room<char>{data + size(), capacity - size()}, capacity);
    bytes_ = {data, size()};
    marks_ = data + capacity;
  }
  char* end = buffer_->room.take(more.size());
  std::ranges::copy(more, end);
  bytes_ = {bytes_.data(), total};
  return end + buffer_->capacity;
}

void Text::copy_marks(char* to) const {
  if (marks_ == nullptr) {
    std::fill_n(to, size(), 0);
  } else {
    std::copy_n(marks_, size(), to);
  }
}

size_t Text::count_characters(Arena& arena) const {
  arena.spend_bytes(size());
  size_t count = 0;
  for (size_t at = 0; at < size(); ++count) at += (bytes_[at] & 0x80) == 0 ? 1 : character_at(bytes_, at).size;
  return count;
}

std::optional<size_t> Text::offset_of(Arena& arena, int64_t index) const {
  const bool from_end = index < 0;
  size_t at = from_end ? size() : 0;
  for (; index > 0 && at < size(); --index) at += character_at(bytes_, at).size;
  for (; index < 0 && at > 0; ++index) at -= character_before(bytes_, at).size;
  arena.spend((from_end ? size() - at : at) / 4);
  return index == 0 ? std::optional(at) : std::nullopt;
}

size_t Text::find(Arena& arena, std::string_view needle, size_t begin) const {
  if (begin + needle.size() > size()) return kNotFound;
  if (needle.empty()) return begin;
  // Unlike string_view::find, memmem is linear on repetitive text.
  const auto* found = static_cast<const char*>(memmem(&bytes_[begin], size() - begin, needle.data(), needle.size()));
  const size_t at = found == nullptr ? kNotFound : found - bytes_.data();
  arena.spend_bytes(std::min(at, size()) - begin + needle.size());
  return at;
}

size_t Text::find_last(Arena& arena, std::string_view needle) const {
  if (needle.size() > size()) return kNotFound;
  for (size_t at = size() - needle.size() + 1; at-- > 0;) {
    arena.spend_bytes(needle.size());
    if (bytes_.substr(at).starts_with(needle)) return at;
  }
  return kNotFound;
}

}  // namespace stretto::jinja
