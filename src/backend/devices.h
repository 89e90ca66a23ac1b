#pragma once

#include <memory>
#include <string_view>

#include "backend/backend.h"

namespace stretto {

// `device` is "cpu", "cuda", or "auto" for CUDA where it works. `threads` is for the CPU; 0 is one per core.
std::unique_ptr<Backend> open_backend(std::string_view device, int threads);

}  // namespace stretto
