// The vision towers of Gemma 4 and DiffusionGemma, and what the unified Gemma 4 has in place of one.
#pragma once

#include <memory>
#include <string>

#include "models/layers/vision_tower.h"

namespace stretto {

// Null for a text-only checkpoint. `config` is the whole checkpoint's, and `prefix` that of `vision_tower` and
// `embed_vision`.
std::unique_ptr<VisionTower> load_gemma_vision(Loader& loader, const std::string& prefix, const Config& config,
                                               const TargetTraits& text);

}  // namespace stretto
