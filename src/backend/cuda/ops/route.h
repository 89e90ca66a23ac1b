// Chooses each row's experts on the device.
#pragma once

#include "backend/cuda/runtime/queue.h"
#include "backend/routing.h"

namespace stretto::cuda {

void route(Queue& queue, const Route& op);

}  // namespace stretto::cuda
