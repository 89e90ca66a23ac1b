#pragma once

#include <string>

#include "checkpoint/checkpoint.h"
#include "checkpoint/hub/settings.h"

namespace stretto {

struct HubLocation {
  std::string repository;  // A valid Hub name.
  std::string folder;      // Inside the repository; empty for its root.
  std::string gguf;        // A GGUF file in that folder, or a quantization; may be empty.
};

// Brings the files that we read from a repository into the cache.
Checkpoint fetch_snapshot(const HubSettings& settings, const HubLocation& location, FetchOptions options);

}  // namespace stretto
