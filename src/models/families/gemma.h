// Gemma 4, and DiffusionGemma, which runs the same network as a causal encoder and as a denoising decoder.
#pragma once

#include <memory>

#include "checkpoint/config.h"
#include "models/target.h"
#include "runtime/loader.h"

namespace stretto {

std::unique_ptr<Target> load_gemma4(Loader& loader, const Config& config);
std::unique_ptr<Target> load_diffusion_gemma(Loader& loader, const Config& config);

}  // namespace stretto
