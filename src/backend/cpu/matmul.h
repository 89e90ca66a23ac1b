#pragma once

#include <span>
#include <vector>

#include "backend/cpu/matrix.h"

namespace stretto::cpu {

// So many rows take a band together. Their packed activations are read again for each band, and should stay in cache.
inline constexpr int kMaxMatmulRows = 192;

struct MatmulTask {
  Matmul op;
  const int* x_rows = nullptr;  // If set, row i of the result comes from this row of op.x.
};

// Runs independent matmuls as one parallel job.
class MatmulRunner {
 public:
  explicit MatmulRunner(Machine& machine) : machine_(machine) {}

  void run(std::span<const MatmulTask> matmuls);

 private:
  // Some consecutive rows of one matmul.
  struct Block {
    const MatmulTask* matmul;
    int first_row;
    int first_packing_task;  // A task packs a row,
    int first_band_task;     // or multiplies a band.
    size_t input_offset;
    PackedRows input;
  };

  void multiply_band(const Block& block, int band_index, int thread);

  Machine& machine_;
  std::vector<Block> blocks_;
  Scratch inputs_;
};

}  // namespace stretto::cpu
