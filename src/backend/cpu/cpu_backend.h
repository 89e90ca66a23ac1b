#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.h"
#include "backend/options.h"

namespace stretto {

// The instruction sets that this build has and this processor runs, best first.
std::vector<std::string> cpu_simd_targets();

// An empty `simd_target` is the best one.
std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options, std::string_view simd_target = {});

}  // namespace stretto
