#pragma once

#include "backend/cuda/queue.h"
#include "backend/scoring.h"

namespace stretto::cuda {

void score(Queue& queue, const Scoring& op);

}  // namespace stretto::cuda
