#pragma once

#include "text/jinja/syntax.h"
#include "text/marked_text.h"

namespace stretto::jinja {

// `variables` lives in `arena`, whose limits apply. Whatever goes wrong is an invalid argument that names the line.
MarkedText render(const Program& program, Arena& arena, const Dict& variables);

}  // namespace stretto::jinja
