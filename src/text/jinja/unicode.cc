#include "text/jinja/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/text_file.h"

namespace stretto::jinja {
namespace {

constexpr Character kInvalidByte = {0xFFFD, 1};

bool in_categories(char32_t code_point, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(code_point);
  return category >= first && category <= last;
}

}  // namespace

Character character_at(std::string_view text, size_t begin) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data() + begin);
  if (*bytes < 0x80) return {*bytes, 1};
  utf8proc_int32_t code_point = 0;
  const utf8proc_ssize_t size = utf8proc_iterate(bytes, text.size() - begin, &code_point);
  return size > 0 ? Character{static_cast<char32_t>(code_point), static_cast<size_t>(size)} : kInvalidByte;
}

Character character_before(std::string_view text, size_t end) {
  size_t size = 1;
  while (size < std::min<size_t>(end, 4) && (text[end - size] & 0xC0) == 0x80) ++size;
  const Character character = character_at(text.substr(0, end), end - size);
  return character.size == size ? character : kInvalidByte;
}

bool is_space(char32_t code_point) {
  if (code_point < 0x80) return (code_point >= '\t' && code_point <= '\r') || (code_point >= 0x1C && code_point <= ' ');
  return code_point == 0x85 || in_categories(code_point, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_letter(char32_t code_point) { return in_categories(code_point, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO); }
bool is_digit(char32_t code_point) { return utf8proc_category(code_point) == UTF8PROC_CATEGORY_ND; }
bool is_lower(char32_t code_point) { return utf8proc_category(code_point) == UTF8PROC_CATEGORY_LL; }
bool is_upper(char32_t code_point) { return utf8proc_category(code_point) == UTF8PROC_CATEGORY_LU; }

bool is_printable(char32_t code_point) {
  return code_point == ' ' || in_categories(code_point, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

std::string upper_case(char32_t code_point) {
  // The letters with no single capital, such as sharp s and the ligatures, are those that fold to several.
  std::array<utf8proc_int32_t, 4> folded{};
  int boundary = 0;
  utf8proc_ssize_t count = 1;
  if (code_point >= 0x80 && is_lower(code_point)) {
    count = utf8proc_decompose_char(code_point, folded.data(), folded.size(), UTF8PROC_CASEFOLD, &boundary);
  }
  if (count == 1) folded[0] = code_point;
  std::string text;
  for (int i = 0; i < count; ++i) append_utf8(text, utf8proc_toupper(folded.at(i)));
  return text;
}

std::string lower_case(char32_t code_point) {
  if (code_point == U'\u0130') return "i\u0307";
  std::string text;
  append_utf8(text, utf8proc_tolower(code_point));
  return text;
}

size_t skip_space(std::string_view text, size_t begin) {
  while (begin < text.size()) {
    const Character character = character_at(text, begin);
    if (!is_space(character.code_point)) break;
    begin += character.size;
  }
  return begin;
}

size_t trailing_space(std::string_view text) {
  size_t end = text.size();
  while (end > 0) {
    const Character character = character_before(text, end);
    if (!is_space(character.code_point)) break;
    end -= character.size;
  }
  return end;
}

}  // namespace stretto::jinja
