// The ops of block drafters.
#pragma once

#include "backend/cuda/runtime/queue.h"
#include "backend/drafting.h"

namespace stretto::cuda {

void convolve_block(Queue& queue, const BlockConvolution& op);
void limit_logits(Queue& queue, const LimitLogits& op);
void pick_drafts(Queue& queue, const PickDrafts& op);

}  // namespace stretto::cuda
