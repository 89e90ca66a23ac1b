// LLaDA2.0, 2.1 and 2.2: block diffusion on Qwen3's layers, with partial RoPE and DeepSeek-V3's mixture of experts.
#pragma once

#include <memory>

#include "checkpoint/config.h"
#include "models/target.h"
#include "runtime/loader.h"

namespace stretto {

std::unique_ptr<Target> load_llada2(Loader& loader, const Config& config);

}  // namespace stretto
