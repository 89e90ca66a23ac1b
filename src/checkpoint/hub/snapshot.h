#pragma once

#include <string>

#include "checkpoint/checkpoint.h"
#include "checkpoint/hub/settings.h"

namespace stretto {

// Brings the files that we read from a repository into the cache. `repository` must be a valid Hub name.
Checkpoint fetch_snapshot(const HubSettings& settings, const std::string& repository, FetchOptions options);

}  // namespace stretto
