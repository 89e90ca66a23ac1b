#include "text/bpe/characters.h"

#include <utf8proc.h>

#include <array>

#include "base/text_file.h"
#include "text/utf8.h"

namespace stretto::bpe {
namespace {

// Printable Latin-1 characters spell themselves; the other 68 bytes take U+0100 onwards, in order.
struct ByteAlphabet {
  std::array<char16_t, 256> letter{};
  std::array<int, 256 + 68> byte{};  // -1 for a character outside the alphabet.

  constexpr ByteAlphabet() {
    byte.fill(-1);
    int spare = 256;
    for (int value = 0; value < 256; ++value) {
      const bool printable = (value > 0x20 && value < 0x7F) || (value > 0xA0 && value != 0xAD);
      letter[value] = static_cast<char16_t>(printable ? value : spare++);
      byte[letter[value]] = value;
    }
  }
};
constexpr ByteAlphabet kAlphabet;

utf8proc_category_t category(char32_t code_point) { return utf8proc_category(static_cast<int32_t>(code_point)); }

bool is_space(char32_t code_point) {
  if ((code_point >= '\t' && code_point <= '\r') || code_point == 0x85) return true;
  const utf8proc_category_t kind = category(code_point);
  return kind >= UTF8PROC_CATEGORY_ZS && kind <= UTF8PROC_CATEGORY_ZP;
}

}  // namespace

size_t leading_space_size(std::string_view text) {
  size_t size = 0;
  while (size < text.size()) {
    const Utf8Char next = first_char(text.substr(size));
    if (!is_space(next.code_point)) break;
    size += next.size;
  }
  return size;
}

size_t trailing_space_size(std::string_view text) {
  size_t size = 0;
  while (size < text.size()) {
    const Utf8Char previous = last_char(text.substr(0, text.size() - size));
    if (!is_space(previous.code_point)) break;
    size += previous.size;
  }
  return size;
}

bool is_word_char(char32_t code_point) {
  const utf8proc_category_t kind = category(code_point);
  const bool letter_mark_or_digit = kind >= UTF8PROC_CATEGORY_LU && kind <= UTF8PROC_CATEGORY_NL;
  const bool joiner = code_point == 0x200C || code_point == 0x200D;
  return letter_mark_or_digit || joiner || kind == UTF8PROC_CATEGORY_PC;
}

void append_byte_level(std::string& spelled, std::string_view bytes) {
  for (const char byte : bytes) append_utf8(spelled, kAlphabet.letter[static_cast<unsigned char>(byte)]);
}

std::string from_byte_level(std::string_view token) {
  std::string bytes;
  for (size_t at = 0; at < token.size();) {
    const Utf8Char next = first_char(token.substr(at));
    if (next.code_point >= kAlphabet.byte.size() || kAlphabet.byte[next.code_point] < 0) return std::string(token);
    bytes += static_cast<char>(kAlphabet.byte[next.code_point]);
    at += next.size;
  }
  return bytes;
}

}  // namespace stretto::bpe
