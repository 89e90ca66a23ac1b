// Nemotron's diffusion mode: block after block, bidirectional passes fill masks by confidence.
#pragma once

#include <memory>
#include <span>

#include "decode/method.h"

namespace stretto {

extern const Method kMaskedDiffusion;

// How many masks a step fills, given their confidences in falling order. Every rule accepts a leading run, and at least
// one. `steps_left` counts this step.
int count_unmasked(const MaskedSettings& settings, std::span<const float> confidences, int steps_left);

}  // namespace stretto
