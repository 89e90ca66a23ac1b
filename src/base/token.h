#pragma once

#include <cstdint>

namespace stretto {

using Token = int32_t;

inline constexpr Token kNoToken = -1;

}  // namespace stretto
