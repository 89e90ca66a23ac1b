// Character classes as the `tokenizers` library defines them. All text is valid UTF-8.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace stretto::bpe {

// Bytes of white space at either end.
size_t leading_space_size(std::string_view text);
size_t trailing_space_size(std::string_view text);

bool is_word_char(char32_t code_point);

// Byte-level vocabularies spell each byte as a printable character.
void append_byte_level(std::string& spelled, std::string_view bytes);

// The reverse. A token with a character from outside that alphabet stands for itself.
std::string from_byte_level(std::string_view token);

}  // namespace stretto::bpe
