// Matmuls of rows with packed weights.
#pragma once

#include <memory>

#include "backend/cuda/matmul/matrix.h"
#include "backend/cuda/runtime/queue.h"
#include "backend/ops.h"

namespace stretto::cuda {

// Whether matmuls can read `x`.
bool is_aligned_operand(const Rows& x);

std::unique_ptr<Matrix> load_matrix(Queue& queue, const MatrixSource& source);

void matmul(Queue& queue, const Matmul& op);

// The matmul of a head. Its rows stay in BF16 even with FP8 activations, since their rounding would go straight into
// the logits.
void head_matmul(Queue& queue, const Matmul& op);

}  // namespace stretto::cuda
