// The parts of Python's two string formatting languages that templates use. Anything else is refused by name.
#pragma once

#include "text/jinja/builtins.h"

namespace stretto::jinja {

// `pattern % arguments`: %s, %r, %d, %i, %x, %e, %f and %g, with a (key), the flags - and 0, a width and a precision.
Text format_percent(Arena& arena, const Text& pattern, const Value& arguments);

// str.format: {}, {0} and {name}, with an optional :[<>][0][width][.precision][type].
Text format_braces(Arena& arena, const Text& pattern, const Arguments& arguments);

}  // namespace stretto::jinja
