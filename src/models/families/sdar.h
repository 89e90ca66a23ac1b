// SDAR: Qwen3 or Qwen3-MoE, trained further for block diffusion.
#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/config.h"
#include "models/target.h"
#include "runtime/loader.h"

namespace stretto {

std::unique_ptr<Target> load_sdar(Loader& loader, const Config& config, const std::filesystem::path& folder);

}  // namespace stretto
