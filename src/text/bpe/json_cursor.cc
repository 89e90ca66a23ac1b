#include "text/bpe/json_cursor.h"

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "base/error.h"
#include "base/text_file.h"
#include "text/utf8.h"

namespace stretto::bpe {

void JsonCursor::fail_expecting(std::string_view what) const {
  if (at_ >= text_.size()) fail("the JSON is cut off after {} bytes", text_.size());
  fail("expected {} at byte {} of the JSON", what, at_);
}

char JsonCursor::peek() {
  for (size_t at = at_; at < text_.size(); ++at) {
    const char next = text_[at];
    if (next == ' ' || next == '\n' || next == '\r' || next == '\t') continue;
    at_ = at;
    return next;
  }
  at_ = text_.size();
  return 0;
}

bool JsonCursor::accept(char symbol) {
  if (peek() != symbol) return false;
  ++at_;
  return true;
}

void JsonCursor::expect(char symbol) {
  if (!accept(symbol)) fail_expecting(strformat("'{}'", symbol));
}

void JsonCursor::expect_end() {
  peek();
  if (at_ < text_.size()) fail_expecting("the end");
}

char32_t JsonCursor::read_hex() {
  const std::string_view digits = text_.substr(at_, 4);
  uint16_t unit = 0;
  const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr;
  if (end - digits.data() != 4) fail_expecting("four hexadecimal digits");
  at_ += 4;
  return unit;
}

char32_t JsonCursor::read_escape() {
  constexpr std::string_view kNames = "\"\\/bfnrtu";
  constexpr std::string_view kValues = "\"\\/\b\f\n\r\t";
  const size_t kind = at_ < text_.size() ? kNames.find(text_[at_]) : std::string_view::npos;
  if (kind == std::string_view::npos) fail_expecting("an escape");
  ++at_;
  if (kind < kValues.size()) return kValues[kind];
  const char32_t high = read_hex();
  if ((high & 0xF800) != 0xD800) return high;
  if (high >= 0xDC00 || !text_.substr(at_).starts_with("\\u")) fail_expecting("a surrogate pair");
  at_ += 2;
  const char32_t low = read_hex();
  if ((low & 0xFC00) != 0xDC00) fail_expecting("a surrogate pair");
  return 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
}

std::string_view JsonCursor::read_string() {
  expect('"');
  unescaped_.clear();
  for (;;) {
    const std::string_view rest = text_.substr(at_);
    const auto end = std::ranges::find_if(rest, [](char byte) { return byte == '"' || byte == '\\'; });
    const std::string_view plain(rest.begin(), end);
    const size_t valid = valid_utf8_size(plain);
    at_ += valid;
    if (valid < plain.size() || end == rest.end()) fail_expecting("UTF-8");
    ++at_;
    if (*end == '"') return unescaped_.empty() ? plain : unescaped_ += plain;
    unescaped_ += plain;
    append_utf8(unescaped_, read_escape());
  }
}

int JsonCursor::read_index(int limit) {
  peek();
  int value = -1;
  const char* end = std::from_chars(text_.data() + at_, text_.data() + text_.size(), value).ptr;
  if (value < 0 || value >= limit) fail_expecting(strformat("a whole number below {}", limit));
  at_ = end - text_.data();
  return value;
}

std::string_view JsonCursor::skip_value() {
  const size_t begin = at_;
  for (size_t depth = 0;;) {
    const char next = peek();
    const bool closes = next == '}' || next == ']';
    if (next == 0) fail_expecting("a value");
    if (depth == 0 && (closes || next == ',')) return text_.substr(begin, at_ - begin);
    if (next == '"') {
      read_string();
    } else {
      depth += (next == '{' || next == '[') - closes;
      ++at_;
    }
  }
}

}  // namespace stretto::bpe
