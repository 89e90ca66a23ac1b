#include "base/format.h"

#include <fmt/format-inl.h>

// fmt's headers leave these to its compiled library, which this file stands in for.
template fmt::detail::thousands_sep_result<char> fmt::detail::thousands_sep_impl<char>(fmt::locale_ref);
template char fmt::detail::decimal_point_impl<char>(fmt::locale_ref);

namespace stretto {

std::string format_packed(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string format_bytes(size_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (value >= 1e9) return strformat("{:.1f} GB", value / 1e9);
  if (value >= 1e6) return strformat("{:.0f} MB", value / 1e6);
  if (value >= 1e3) return strformat("{:.0f} kB", value / 1e3);
  return strformat("{} B", bytes);
}

std::string join(std::span<const std::string> items, std::string_view separator) {
  std::string text;
  for (const std::string& item : items) {
    if (&item != items.data()) text += separator;
    text += item;
  }
  return text;
}

}  // namespace stretto
