// From a checkpoint to the model that it holds.
#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/config.h"
#include "models/drafters/draft_model.h"
#include "runtime/loader.h"

namespace stretto {

// `folder` is where the checkpoint's further files are; empty if it has none.
std::unique_ptr<Target> load_target(Loader& loader, const Config& config, const std::filesystem::path& folder);

// The drafter inside the target's own files, or null.
std::unique_ptr<DraftModel> load_own_drafter(Loader& loader, const Config& config, const Target& target);

// Detects the kind, and refuses by name those that are not supported.
std::unique_ptr<DraftModel> load_drafter(Loader& loader, const Config& config, Target& target);

}  // namespace stretto
