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

// Some rows that are multiplied with one matrix of a bank.
struct RowGroup {
  int matrix = 0;
  int first_row = 0;
  int rows = 0;
};

// A list of groups that an earlier kernel writes.
struct RowGroups {
  const RowGroup* groups = nullptr;
  const int* count = nullptr;
  int capacity = 0;
  int max_rows = 0;      // In a group; a result of `group_rows`.
  bool settled = false;  // Whether an earlier matmul has waited for the list, so that this one need not.
};

// The limit on a group's rows that suits matrices that get about `typical_rows` each.
int group_rows(const Device& device, const PackedMatrix& gate_up, const PackedMatrix& down, int typical_rows);

void grouped_matmul(Queue& queue, Rows x, const PackedMatrix& bank, const RowGroups& groups, Rows out);

}  // namespace stretto::cuda
