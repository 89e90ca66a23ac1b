// From a checkpoint to the model that it holds.
#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/config.h"
#include "models/target.h"
#include "runtime/loader.h"

namespace stretto {

// `folder` is where the checkpoint's further files are; empty if it has none.
std::unique_ptr<Target> load_target(Loader& loader, const Config& config, const std::filesystem::path& folder);

}  // namespace stretto
