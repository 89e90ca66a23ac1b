#include "models/layers/gemma_vision.h"

namespace stretto {

std::unique_ptr<VisionTower> load_gemma_vision(Loader& loader, const std::string& prefix, const Config& config,
                                               const TargetTraits& text) {
  // Text-only conversions drop the tower, and may keep its config.
  const bool dropped = loader.weights.has_prefix("") && !loader.weights.has_prefix(prefix + "vision_tower.");
  if (dropped || !config.child("vision_config").has("hidden_size")) return nullptr;
  return std::make_unique<VisionTower>(loader, prefix, config, text);
}

}  // namespace stretto
