#pragma once

#include "checkpoint/config.h"

namespace stretto {

// Refuses sizes far beyond any real model's, and constants that would make the arithmetic meaningless, in `config` and
// its nested configs. After it, products of sizes fit an int, and a dry run, which has no tensors to contradict the
// config, takes little time and memory.
void check_limits(const Config& config);

}  // namespace stretto
