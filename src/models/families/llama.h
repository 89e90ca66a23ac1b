// Llama, Qwen3, Qwen3-MoE and Nemotron-Labs-Diffusion: one stack of LlamaLayer under different names.
#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/config.h"
#include "models/target.h"
#include "runtime/loader.h"

namespace stretto {

std::unique_ptr<Target> load_llama(Loader& loader, const Config& config);
std::unique_ptr<Target> load_qwen3(Loader& loader, const Config& config);

// With the draft LoRA in `folder`/linear_spec_lora, if there is one.
std::unique_ptr<Target> load_nemotron(Loader& loader, const Config& config, const std::filesystem::path& folder);

}  // namespace stretto
