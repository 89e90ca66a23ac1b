#pragma once

#include <cstddef>

#include "backend/cuda/runtime/queue.h"
#include "backend/delta_net.h"

namespace stretto::cuda {

size_t delta_net_layer_bytes(const DeltaNetShape& shape);

void delta_net(Queue& queue, const DeltaNet& op);

}  // namespace stretto::cuda
