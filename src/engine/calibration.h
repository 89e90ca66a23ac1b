// The load options' side of int4-calibrated: its text, and the cache of its results.
#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/weights.h"
#include "engine/open_model.h"

namespace stretto {

// Whether the options ask for it. Throws if they name a calibration text without it, or what it cannot be used with.
bool wants_calibration(const EngineOptions& options);

void write_calibrated_model(const ModelFiles& files, const EngineOptions& options, const std::filesystem::path& folder);

// Calibrates unless an earlier load of the same files and text did.
std::unique_ptr<Weights> open_calibrated_weights(const ModelFiles& files, const EngineOptions& options);

}  // namespace stretto
