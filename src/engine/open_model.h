// From the names that a user gives to a model on a device.
#pragma once

#include <filesystem>

#include "checkpoint/config.h"
#include "engine/loaded_model.h"
#include "stretto/engine.h"

namespace stretto {

struct ModelFiles {
  std::string name;
  std::filesystem::path folder;
  uint64_t weight_bytes = 0;
  Config config;

  // Empty if the checkpoint lacks the file.
  Config optional_config(const char* file) const;
};

// Checks the options, and downloads what is missing.
ModelFiles fetch_model(const EngineOptions& options, bool with_weights);

LoadedModel open_model(const ModelFiles& files, const EngineOptions& options);

ModelInfo describe_model(const ModelFiles& files, const LoadedModel& model);

}  // namespace stretto
