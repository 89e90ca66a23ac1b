// The drafters that come as checkpoints of their own. Those that read a target's features refuse one that they do not
// fit, and tap its layers.
#pragma once

#include <memory>

#include "checkpoint/config.h"
#include "models/drafters/draft_model.h"
#include "runtime/loader.h"

namespace stretto {

// DFlash, DFlash 2 or DSpark.
std::unique_ptr<DraftModel> load_dflash(Loader& loader, const Config& config, Target& target);
std::unique_ptr<DraftModel> load_eagle3(Loader& loader, const Config& config, Target& target);
std::unique_ptr<DraftModel> load_gemma_assistant(Loader& loader, const Config& config, const Target& target);

// Any model that decodes token by token. That its tokens are the target's is for the caller to check.
std::unique_ptr<DraftModel> load_plain_model(Loader& loader, const Config& config);

}  // namespace stretto
