#pragma once

#include <span>
#include <string>
#include <string_view>

namespace stretto {

// "; did you mean NAME?" with the likeliest of `names`, to end a message; empty if `word` resembles none.
std::string suggest_name(std::string_view word, std::span<const std::string> names);

}  // namespace stretto
