// The matmul of wide beliefs with the head. It sums over the head's rows, in runs that depend on the head alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/cuda/sampling/tile.h"

namespace stretto::cuda {

// A block takes every row, this many columns and one run of tokens.
inline constexpr int kBeliefColumns = 128;

struct BeliefMatmul {
  PackedMatrix head;
  const int32_t* tile_rows;  // [rows].
  int rows;
  int run_groups;
  int runs;
  int padded_columns;
  bool wgmma;
  std::byte* shares;  // BF16, relative to a row's largest; [steps, rows, a step's tokens], as in shared memory.
  float* sums;        // [runs, rows, padded_columns].
};

// For the given rows of a tile, of which there may be none.
BeliefMatmul plan_belief_matmul(Queue& queue, Workspace& workspace, const PackedMatrix& head,
                                std::span<const int32_t> rows);

// A step is 64 tokens, in the order of the head's rows in a block of BF16, with the 128-byte swizzle.
void multiply_beliefs_sm90(Queue& queue, const BeliefMatmul& matmul, dim3 grid);

}  // namespace stretto::cuda
