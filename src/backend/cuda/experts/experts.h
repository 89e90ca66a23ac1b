// Mixtures of experts.
#pragma once

#include <memory>
#include <span>

#include "backend/cuda/runtime/queue.h"
#include "backend/ops.h"
#include "backend/routing.h"

namespace stretto::cuda {

std::unique_ptr<ExpertBank> load_experts(Queue& queue, std::span<const ExpertSource> experts);

// All the ops of a layer. `shared` is empty, or the gated matmul and the down projection of a shared MLP.
void mix_experts(Queue& queue, const Route& route, std::span<const Matmul> shared, const Experts& op);

}  // namespace stretto::cuda
