// From a checkpoint to the drafter that it holds.
#pragma once

#include <memory>

#include "checkpoint/config.h"
#include "models/drafters/draft_model.h"
#include "runtime/loader.h"

namespace stretto {

// Whether the checkpoint can only draft, and not run requests itself.
bool is_drafter(const Config& config);

// The drafter inside the target's own files, or null.
std::unique_ptr<DraftModel> load_own_drafter(Loader& loader, const Config& config, const Target& target);

// Detects the kind, and refuses by name those that are not supported.
std::unique_ptr<DraftModel> load_drafter(Loader& loader, const Config& config, Target& target);

}  // namespace stretto
