#pragma once

#include <cstddef>
#include <string_view>

namespace stretto {

// What a non-empty run of bytes begins with.
struct Utf8Char {
  enum class Status { kValid, kCutOff, kInvalid };

  Status status;
  size_t size;          // Unless valid: the bytes that one U+FFFD stands for (Unicode's "maximal subpart").
  char32_t code_point;  // If valid.
};

inline Utf8Char first_char(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return {Utf8Char::Status::kValid, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {Utf8Char::Status::kInvalid, 1, 0};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The range of the second byte rules out overlong forms, surrogates and values past U+10FFFF.
  unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code_point = lead & 0x7F >> size;
  for (size_t i = 1; i < size; ++i, low = 0x80, high = 0xBF) {
    if (i == bytes.size()) return {Utf8Char::Status::kCutOff, i, 0};
    const auto next = static_cast<unsigned char>(bytes[i]);
    if (next < low || next > high) return {Utf8Char::Status::kInvalid, i, 0};
    code_point = code_point << 6 | (next & 0x3F);
  }
  return {Utf8Char::Status::kValid, size, code_point};
}

// The last character of valid, non-empty text.
inline Utf8Char last_char(std::string_view text) {
  size_t at = text.size() - 1;
  while ((text[at] & 0xC0) == 0x80) --at;
  return first_char(text.substr(at));
}

// The length of the longest prefix that is whole characters.
inline size_t valid_utf8_size(std::string_view bytes) {
  size_t at = 0;
  while (at < bytes.size()) {
    const Utf8Char next = first_char(bytes.substr(at));
    if (next.status != Utf8Char::Status::kValid) break;
    at += next.size;
  }
  return at;
}

}  // namespace stretto
