// The drafters that come as checkpoints of their own. Each refuses a target that it does not fit, and taps its layers.
#pragma once

#include <memory>

#include "checkpoint/config.h"
#include "models/drafters/draft_model.h"
#include "runtime/loader.h"

namespace stretto {

std::unique_ptr<DraftModel> load_dflash(Loader& loader, const Config& config, Target& target);
std::unique_ptr<DraftModel> load_eagle3(Loader& loader, const Config& config, Target& target);
std::unique_ptr<DraftModel> load_gemma_assistant(Loader& loader, const Config& config, const Target& target);

}  // namespace stretto
