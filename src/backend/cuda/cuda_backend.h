#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backend/backend.h"
#include "backend/options.h"

namespace stretto {

// Nothing if there is a driver and a GPU that this build has kernels for.
std::optional<std::string> why_cuda_is_unusable();

// Reads two environment variables: STRETTO_CUDA_KERNELS=sm80 keeps to the kernels that every supported GPU runs, and
// STRETTO_CUDA_PROFILE=1 times each kernel on its own and prints the totals when the back end is destroyed.
std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options);

}  // namespace stretto
