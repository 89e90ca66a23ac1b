// JSON Schema's string formats, as regular expressions.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace stretto::grammar {

// A pattern that matches only valid strings, though not every valid one. Nothing for a format that is not known.
std::optional<std::string> format_pattern(std::string_view format);

}  // namespace stretto::grammar
