#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace stretto::jinja {

// Jinja with loop controls and transformers' generation tag, and without the tags that load other templates.
// A syntax error is a failure that names the line.
Program parse(std::string_view source);

}  // namespace stretto::jinja
