#pragma once

#include <span>

#include "backend/cuda/matmul/matrix.h"
#include "backend/cuda/runtime/queue.h"

namespace stretto::cuda {

// Uploads matrices of one shape and packs them one after another, unsplit. Mixed formats get the narrowest packing
// that holds them all.
PackedWeights repack(Queue& queue, std::span<const MatrixSource* const> sources);

}  // namespace stretto::cuda
