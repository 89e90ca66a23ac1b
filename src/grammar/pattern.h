// The regular expressions of `pattern` and `format`.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace stretto::grammar {

struct Pattern {
  std::string regex;     // For XGrammar, which matches it against the whole string.
  size_t positions = 0;  // How many characters it has with its counted repeats written out.
};

// Rejects what XGrammar would ignore or misread.
Pattern read_pattern(std::string_view pattern);

// For `read_pattern`. Rejects a format that is not known.
std::string format_pattern(std::string_view format);

}  // namespace stretto::grammar
