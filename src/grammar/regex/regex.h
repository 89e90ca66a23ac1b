// Reads regular expressions in the syntax that JavaScript and Python share.
#pragma once

#include <string_view>

#include "grammar/regex/dfa.h"

namespace stretto::grammar {

enum class Anchoring {
  kSearch,  // The expression matches anywhere in the text, as JSON Schema's `pattern` does.
  kWhole,
};

// A refusal's message begins with "it", and leaves it to the caller to name the expression.
Terms::Term read_regex(Terms& terms, std::string_view regex, Anchoring anchoring);

}  // namespace stretto::grammar
