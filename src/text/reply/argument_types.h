// The XML form of a call does not quote strings, so only a parameter's schema tells 42 from "42".
#pragma once

#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace stretto::reply {

// The JSON for `text` as the argument `key` of a tool that has these `parameters`, which may be null.
std::string typed_argument(const Json& parameters, std::string_view key, std::string_view text);

bool declares_parameter(const Json& parameters, std::string_view key);

}  // namespace stretto::reply
