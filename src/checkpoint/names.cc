#include "checkpoint/names.h"

#include <algorithm>

#include "base/error.h"

namespace stretto {
namespace {

constexpr size_t kMaxShownBytes = 200;

bool is_control(unsigned char byte) { return byte < 0x20 || byte == 0x7F; }

}  // namespace

std::string printable(std::string_view text) {
  std::string shown(text.substr(0, kMaxShownBytes));
  std::ranges::replace_if(
      shown, [](unsigned char byte) { return is_control(byte) || byte >= 0x80; }, '?');
  return text.size() > kMaxShownBytes ? shown + "..." : shown;
}

bool is_name_character(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') || (letter >= '0' && letter <= '9') ||
         letter == '-' || letter == '.' || letter == '_';
}

bool stays_inside(std::string_view path) {
  if (std::ranges::any_of(path, is_control) || path.find('\\') != std::string_view::npos) return false;
  const std::string parts = strformat("/{}/", path);
  return std::ranges::none_of(std::initializer_list<const char*>{"//", "/./", "/../"},
                              [&](const char* part) { return parts.find(part) != std::string::npos; });
}

}  // namespace stretto
