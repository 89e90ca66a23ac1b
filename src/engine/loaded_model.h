// A model on a device, with its drafter and the plan for the memory that is left. It knows nothing of text.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "checkpoint/config.h"
#include "checkpoint/weights.h"
#include "models/drafters/draft_model.h"
#include "runtime/loader.h"

namespace stretto {

struct ModelSource {
  Config config;
  std::unique_ptr<Weights> weights;
  std::filesystem::path folder;  // Empty for random weights.
};

struct MemoryLimits {
  int max_context = 0;       // 0 is the model's, or as much of it as fits.
  uint64_t cache_bytes = 0;  // 0 is most of what the device has left.
};

struct MemoryPlan {
  int prefill_rows = 0;  // Per pass.
  int max_context = 0;
  size_t cache_bytes = 0;
};

struct LoadedModel {
  std::unique_ptr<Backend> backend;  // First, so that it goes last.
  std::unique_ptr<Target> target;
  std::unique_ptr<DraftModel> drafter;  // May be null.
  WeightTotals totals;
  MemoryPlan memory;

  size_t cache_bytes_per_token(bool count_sliding) const;
};

// Every tensor is loaded, knowingly skipped, or named in an error. `drafter` may be null.
LoadedModel load_model(std::unique_ptr<Backend> backend, ModelSource& target, ModelSource* drafter,
                       const MemoryLimits& limits);

// Makes the same checks and adds up the sizes, but brings nothing to the device and plans no memory.
LoadedModel measure_model(std::unique_ptr<Backend> backend, ModelSource& target, ModelSource* drafter);

// The same from a config alone, with its matrices in this format.
LoadedModel measure_model(std::unique_ptr<Backend> backend, const Config& config, WeightFormat format);

// "none" is nothing.
std::optional<WeightFormat> parse_quantization(std::string_view name);

}  // namespace stretto
