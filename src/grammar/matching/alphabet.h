// Grammars match bytes. A token that marks up a reply is a single control byte there, which no other token holds, so
// that text which only looks like a marker is not taken for it.
#pragma once

#include <array>
#include <string>

namespace stretto::grammar {

enum MarkerByte : char {
  kCallOpen = 1,
  kCallClose,
  kStringQuote,
  kArguments,
  kCallId,
  kThoughtOpen,
  kThoughtClose,
  kOpaque,  // Any other token that is not text, such as a special one.
};

constexpr bool is_marker_byte(char byte) { return byte >= kCallOpen && byte <= kOpaque; }

// By byte, the text that a marker's token stands for inside a string. Empty if the model has no such token.
using MarkerTexts = std::array<std::string, kOpaque + 1>;

}  // namespace stretto::grammar
