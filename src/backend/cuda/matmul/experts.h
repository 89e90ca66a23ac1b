// Mixtures of experts.
#pragma once

#include <memory>
#include <span>

#include "backend/cuda/runtime/queue.h"
#include "backend/ops.h"

namespace stretto::cuda {

std::unique_ptr<ExpertBank> load_experts(Queue& queue, std::span<const ExpertSource> experts);

void experts(Queue& queue, const Experts& op);

}  // namespace stretto::cuda
