#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "stretto/error.h"

namespace stretto {

inline constexpr int kMaxJsonDepth = 128;

// Parses in linear time. Throws an Error of `kind` that starts with `what` for bad syntax or too deep a nesting.
Json parse_json(std::string_view text, std::string_view what, ErrorKind kind = ErrorKind::kFailure);

// One line; bytes that are not UTF-8 become U+FFFD.
std::string dump_json(const Json& value);

}  // namespace stretto
