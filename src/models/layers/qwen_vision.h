// The vision tower of Qwen3.5 and its successors.
#pragma once

#include <filesystem>
#include <memory>

#include "models/layers/vision_tower.h"

namespace stretto {

// Null for a text-only checkpoint. `config` is the whole checkpoint's. The image processor's settings are read from
// `folder`, unless that is empty.
std::unique_ptr<VisionTower> load_qwen_vision(Loader& loader, const Config& config, const std::filesystem::path& folder,
                                              const TargetTraits& text);

}  // namespace stretto
