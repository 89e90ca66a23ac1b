// Each section adds to the results.
#pragma once

#include "bench/session.h"

namespace stretto::bench {

// Causal passes after a real prefill, with every row scored.
void time_passes(const Rig& rig);

void time_prefill(const Rig& rig);

// DiffusionGemma's denoising steps, with scoring and self-conditioning.
void time_steps(const Rig& rig);

// Plain decoding, fixed blocks and the auto policy, with a drafter that does its work but whose luck is scripted.
void time_speculation(const Rig& rig);

// A real prompt through the public API, by each method that the model has. It loads the model itself.
std::vector<MethodRate> time_methods(const BenchOptions& options);

}  // namespace stretto::bench
