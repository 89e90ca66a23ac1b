// Characters of UTF-8 text as Python classifies them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace stretto::jinja {

struct Character {
  char32_t code_point;
  size_t size;  // In bytes. A byte that is not UTF-8 reads as U+FFFD of size 1.
};

Character character_at(std::string_view text, size_t begin);
Character character_before(std::string_view text, size_t end);

bool is_space(char32_t code_point);
bool is_letter(char32_t code_point);
bool is_digit(char32_t code_point);
bool is_lower(char32_t code_point);
bool is_upper(char32_t code_point);
bool is_printable(char32_t code_point);
inline bool is_cased(char32_t code_point) { return is_lower(code_point) || is_upper(code_point); }

// One character may map to several.
std::string upper_case(char32_t code_point);
std::string lower_case(char32_t code_point);

// Where the white space that starts at `begin` ends, and where the white space at the end of `text` starts.
size_t skip_space(std::string_view text, size_t begin);
size_t trailing_space(std::string_view text);

}  // namespace stretto::jinja
