// The JSON of a checkpoint's files, which Python wrote.
#pragma once

#include <string_view>

#include "base/json_fwd.h"

namespace stretto {

// As parse_json, but it takes NaN and Infinity, and throws unless the text holds an object.
Json parse_python_object(std::string_view text, std::string_view what);

}  // namespace stretto
