#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/config.h"
#include "checkpoint/weights.h"

namespace stretto {

// Maps one file, or a folder's safetensors (single or sharded) or else its pytorch_model.bin. `config` is the whole of
// config.json, which says how the weights are quantized.
std::unique_ptr<Weights> open_weights(const std::filesystem::path& folder_or_file, const Config& config,
                                      WeightDetail detail = WeightDetail::kValues);

}  // namespace stretto
