// The families that differ from Llama only in their defaults and in a few switches of LlamaStack.
#pragma once

#include <memory>

#include "checkpoint/config.h"
#include "models/families/llama_stack.h"

namespace stretto {

std::unique_ptr<Target> load_llama(Loader& loader, const Config& config);
std::unique_ptr<Target> load_qwen2(Loader& loader, const Config& config);
std::unique_ptr<Target> load_qwen3(Loader& loader, const Config& config);
std::unique_ptr<Target> load_smollm3(Loader& loader, const Config& config);

// Mistral, Ministral and Ministral 3, alone or as the language model of a `mistral3` checkpoint.
std::unique_ptr<Target> load_mistral(Loader& loader, const Config& config);

// Qwen3 or Qwen3-MoE, for the families that keep its layers.
LlamaStackSpec read_qwen3_spec(const Config& config);

}  // namespace stretto
