// An adapter's files, as what they do to each module of the base model.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/tensor.h"

namespace stretto {

inline constexpr const char* kAdapterConfig = "adapter_config.json";

// weight += scale * up . down. With a `magnitude` (DoRA), each row is then scaled to that length.
struct LoraUpdate {
  std::string name;            // As the adapter spells it.
  std::optional<Tensor> up;    // [rows, rank], or [count, rows, rank] for a stack of experts.
  std::optional<Tensor> down;  // [rank, cols], or [count, rank, cols].
  bool transposed = false;     // Both are stored transposed.
  std::optional<Tensor> magnitude;
  float scale = 1;
};

// A tensor that was trained in full, such as those of PEFT's `modules_to_save`.
struct Replacement {
  std::string name;
  Tensor tensor;
};

// Both maps are keyed by `common_name`.
struct AdapterFile {
  static AdapterFile open(const std::filesystem::path& folder);

  std::map<std::string, LoraUpdate, std::less<>> updates;        // By module.
  std::map<std::string, Replacement, std::less<>> replacements;  // By tensor.

  // In MLX, a tied head is the adapted embedding. In PEFT, it stays the base model's.
  bool head_follows_embedding = false;
};

// A name without its leading `model.` and `language_model.`, which depend on the class that a model was loaded as.
std::string_view common_name(std::string_view name);

}  // namespace stretto
