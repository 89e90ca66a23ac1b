#pragma once

#include <span>

#include "backend/cuda/matmul/matrix.h"
#include "backend/cuda/runtime/queue.h"

namespace stretto::cuda {

// The packing that a view gets if it is packed alone.
Packing packing_of(const WeightView& view);

// Uploads matrices of one shape and packs them one after another, unsplit. Mixed formats get the narrowest packing
// that holds them all.
PackedWeights repack(Queue& queue, std::span<const MatrixSource* const> sources);

}  // namespace stretto::cuda
