// The kernel for so few rows that all their columns stay in shared memory, ahead of the ring. A stage is weights alone.
#pragma once

#include "backend/cuda/matmul/kernel.h"

namespace stretto::cuda {

inline constexpr int kFewTileRows = 8;

constexpr int few_rows_stage_blocks(Packing packing) { return 16 / code_bits(packing); }

// What a later matmul reads first: the first `depth` blocks of weights of each of its first `runs` splits.
struct WeightPrefetch {
  const std::byte* data = nullptr;
  int runs = 0;
  int depth = 0;
  int splits = 1;  // This and the next two are as in PackedMatrix.
  int blocks = 0;
  int64_t block_bytes = 0;
};

struct FewRowsParams {
  int row_bytes = 0;
  int ring_offset = 0;
  WeightPrefetch next;  // Goes to L2 behind this matmul's own weights, so that memory stays busy between the two.
  Norm norm;            // If it has an `x`, the kernel does this norm, whose `out` is the matmul's `x`.
};

MatmulKernel<MatmulParams, FewRowsParams> few_rows_kernel(Packing packing);

}  // namespace stretto::cuda
