#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace stretto {

// Device memory, aligned to 256 bytes and freed with its owner, which must not outlive the back end.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

}  // namespace stretto
