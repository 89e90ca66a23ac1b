// From the names that a user gives to a model on a device. Whatever can be refused is refused before any weight is
// downloaded or loaded, by a dry run of the same code that loads the model.
#pragma once

#include "engine/loaded_model.h"
#include "engine/model_files.h"
#include "stretto/engine.h"

namespace stretto {

// Checks the options, and downloads what is missing. Weights are downloaded only if the small files of the model and
// its drafter show that they will run on the device.
ModelFiles fetch_model(const EngineOptions& options, bool with_weights);

// Fetches the drafter too.
LoadedModel open_model(const ModelFiles& files, const EngineOptions& options);

ModelInfo describe_model(const ModelFiles& files, const LoadedModel& model);

}  // namespace stretto
