// Qwen3.5: gated delta nets with gated attention every few layers, and its multi-token prediction head.
#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/config.h"
#include "models/drafters/draft_model.h"
#include "runtime/loader.h"

namespace stretto {

std::unique_ptr<Target> load_qwen3_5(Loader& loader, const Config& config, const std::filesystem::path& folder);

// The head under `mtp.` in the target's own files, or else the split form, in a checkpoint of its own.
std::unique_ptr<DraftModel> load_qwen3_5_mtp(Loader& loader, const Config& config, const Target& target);

}  // namespace stretto
