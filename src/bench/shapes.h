// Published models with random weights, so that full-size speed is measured without a download.
#pragma once

#include "engine/loaded_model.h"
#include "stretto/bench.h"

namespace stretto::bench {

// Loads options.shape, and with `with_drafter` its DFlash drafter if it has one.
LoadedModel load_shape(std::unique_ptr<Backend> backend, const BenchOptions& options, bool with_drafter);

}  // namespace stretto::bench
