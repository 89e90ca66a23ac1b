// String helpers that know ASCII only, whatever the locale.
#pragma once

#include <string>
#include <string_view>

namespace stretto {

inline constexpr std::string_view kBlanks = " \t\r\n";

inline std::string_view trim(std::string_view text) {
  text = text.substr(0, text.find_last_not_of(kBlanks) + 1);
  return text.empty() ? text : text.substr(text.find_first_not_of(kBlanks));
}

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
  return lower;
}

}  // namespace stretto
