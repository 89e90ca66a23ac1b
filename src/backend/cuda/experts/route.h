// Chooses each row's experts on the device.
#pragma once

#include <array>

#include "backend/cuda/experts/kernel.h"

namespace stretto::cuda {

// Rows that the experts' kernel wants in FP8. Spare warps of the routing's launch round them.
struct Rounding {
  Rows x;  // Optional.
  Fp8Rows out;
};

using Roundings = std::array<Rounding, 2>;

void route(Queue& queue, const Route& op, const ExpertRows& routed, const Roundings& roundings);

}  // namespace stretto::cuda
