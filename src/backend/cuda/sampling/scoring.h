#pragma once

#include "backend/cuda/runtime/queue.h"
#include "backend/scoring.h"

namespace stretto::cuda {

void score(Queue& queue, const Scoring& op);

}  // namespace stretto::cuda
