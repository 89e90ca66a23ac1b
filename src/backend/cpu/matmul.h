#pragma once

#include <span>
#include <vector>

#include "backend/cpu/matrix.h"

namespace stretto::cpu {

// So many rows take a band together. Their packed activations are read again for each band, and should stay in cache.
inline constexpr int kMaxProductRows = 192;

struct Product {
  Matmul op;
  const int* x_rows = nullptr;  // If set, row i of the result comes from this row of op.x.
};

// Runs independent products as one parallel job.
class Products {
 public:
  explicit Products(Machine& machine) : machine_(machine) {}

  void run(std::span<const Product> products);

 private:
  // Some consecutive rows of one product.
  struct Block {
    const Product* product;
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
