// A checkpoint's files, read in the same way whether they are a folder or GGUF.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "checkpoint/weights.h"

namespace stretto {

struct ModelFiles : Checkpoint {
  explicit ModelFiles(Checkpoint checkpoint, std::optional<Checkpoint> lora = std::nullopt);

  // Where a file for text or generation is read from: the adapter's copy wins, since fine-tuning may have changed it.
  // Empty if it comes from GGUF.
  std::filesystem::path path_of(const char* file) const;

  // Empty if the checkpoint lacks the file.
  Config optional_config(const char* file) const;

  // Throws if the weights are quantized in a way that we cannot read.
  bool is_quantized() const;

  // Shapes can be had before the weights are fetched. They then come from the config, and may be any that it allows.
  std::unique_ptr<Weights> open_weights(WeightDetail detail) const;

  Config config;
  std::optional<Checkpoint> adapter;  // A LoRA that open_weights merges in.
};

}  // namespace stretto
