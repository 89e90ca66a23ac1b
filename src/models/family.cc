#include "models/family.h"

#include "base/json.h"
#include "checkpoint/config.h"

namespace stretto {

void CheckpointOptions::copy(const Config& from, std::string_view key, std::string_view option) {
  if (from.has(key)) options[option] = from.json().at(key);
}

void CheckpointOptions::unset(std::string_view option) { options.erase(option); }

}  // namespace stretto
