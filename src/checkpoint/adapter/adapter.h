// LoRA adapters of PEFT, mlx-lm and mlx-vlm, merged into a model's weights as they are read.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "checkpoint/weights.h"

namespace stretto {

// An adapted matrix keeps its floating-point type, and a quantized one becomes BF16: rounding it to the same codes
// again would undo most of the update. `check_all_used` covers the adapter's tensors too.
std::unique_ptr<Weights> merge_adapter(std::unique_ptr<Weights> base, const std::filesystem::path& folder);

// If `checkpoint` is an adapter with no model beside it: the folder or Hub name of the model that it was trained on.
std::optional<std::string> base_model_of(const Checkpoint& checkpoint);

// For a model that is loaded without an adapter.
void warn_of_unused_adapter(const Checkpoint& model);

}  // namespace stretto
