// Nemotron-Labs-Diffusion: Ministral 3's layers, trained both to predict the next token and to fill masks.
#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/config.h"
#include "models/target.h"
#include "runtime/loader.h"

namespace stretto {

inline constexpr const char* kNemotronLoraFolder = "linear_spec_lora";

// With the draft LoRA in that sub-folder of `folder`, if there is one.
std::unique_ptr<Target> load_nemotron(Loader& loader, const Config& config, const std::filesystem::path& folder);

}  // namespace stretto
