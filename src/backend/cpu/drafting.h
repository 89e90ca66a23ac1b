#pragma once

#include <span>

#include "backend/cpu/machine.h"
#include "backend/drafting.h"
#include "backend/scoring.h"

namespace stretto::cpu {

void convolve_block(Machine& machine, const BlockConvolution& op);
void limit_logits(Machine& machine, const LimitLogits& op);
void pick_drafts(Machine& machine, const PickDrafts& op, std::span<Score> scores);

}  // namespace stretto::cpu
