// String formatting on fmt's small header, to keep builds short.
#pragma once

#include <fmt/base.h>

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace stretto {

std::string format_packed(fmt::string_view pattern, fmt::format_args arguments);

template <class... Args>
std::string strformat(fmt::format_string<Args...> pattern, Args&&... arguments) {
  return format_packed(pattern, fmt::make_format_args(arguments...));
}

// "1.5 GB", "270 MB", in powers of ten.
std::string format_bytes(size_t bytes);

std::string join(std::span<const std::string> items, std::string_view separator);

}  // namespace stretto
