#pragma once

#include "text/jinja/syntax.h"

namespace stretto::jinja {

// Whether a loop runs over the content of a message of a loop over `messages`, or over a variable named `content`.
// vLLM decides by the same signs whether to hand a template content parts or a string.
bool iterates_content(const Program& program);

}  // namespace stretto::jinja
