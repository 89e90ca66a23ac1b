// From a checkpoint to the model that it holds.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "models/target.h"
#include "runtime/loader.h"

namespace stretto {

// `folder` is where the checkpoint's further files are; empty if it has none.
std::unique_ptr<Target> load_target(Loader& loader, const Config& config, const std::filesystem::path& folder);

// The sub-folders of a checkpoint in which some family looks for a LoRA.
std::vector<std::string> adapter_folders();

}  // namespace stretto
