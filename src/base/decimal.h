#pragma once

#include <optional>
#include <string_view>

namespace stretto {

// The double nearest to a decimal, "inf" or "nan", in any locale. Nothing if that is not all of the text, or if it is
// out of range. It stands in for std::from_chars, which macOS 14 has only for integers.
std::optional<double> parse_double(std::string_view text);

}  // namespace stretto
