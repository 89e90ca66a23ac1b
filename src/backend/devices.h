#pragma once

#include <memory>
#include <string_view>

#include "backend/backend.h"
#include "backend/options.h"

namespace stretto {

// `device` is "cpu", "cuda", or "auto" for CUDA where it works.
std::unique_ptr<Backend> open_backend(std::string_view device, const BackendOptions& options);

}  // namespace stretto
