// What the product kernels are told, and how to find them.
#pragma once

#include <cuda.h>

#include "backend/cuda/product.h"

namespace stretto::cuda {

// Blocks of threads take items in turn. An item is a tile of weights times a tile of rows: over all the matrix's
// splits, or over one if the product is `spread`. Either way the splits are added in order, so the bits are the same.
struct Product {
  PackedMatrix weights;
  Rows x;
  Rows out;
  RowGroups groups;  // If present, these are the tiles of rows.
  int row_tiles = 0;
  float scale = 1;
  bool accumulate = false;
  bool paired_out = false;  // Whether neighbouring outputs can be stored as one.
  bool spread = false;
  float* partials = nullptr;  // A tile of sums for each item if spread, else for each block of threads.
  int* counters = nullptr;
  int stages = 0;           // Blocks in shared memory.
  int prefetch_blocks = 0;  // Further blocks to bring to L2 while earlier kernels run.
  int release_at = 0;
  int evict = 0;
};

// A stage of shared memory holds a block of weights and then a block of x, each aligned for its swizzle.
constexpr int weight_stage_bytes(int block_bytes) { return round_up(block_bytes, 1024); }
constexpr int stage_bytes(int block_bytes, int tile_rows) {
  return weight_stage_bytes(block_bytes) + tile_rows * kBlockColumns * 2;
}

template <class... Parameters>
struct ProductKernel {
  void (*function)(Parameters...) = nullptr;
  int threads = 0;
};

inline constexpr int kSm80TileRows[] = {16, 32, 128};
constexpr int sm80_stages(int tile_rows) { return tile_rows <= 32 ? 4 : 3; }
ProductKernel<Product> sm80_product_kernel(Packing packing, int tile_rows);

inline constexpr int kSm90TileRows[] = {16, 32, 64, 128, 256};
inline constexpr int kSm90BarrierBytes = 16;  // For each stage.
ProductKernel<Product, CUtensorMap> sm90_product_kernel(Packing packing, int tile_rows);

}  // namespace stretto::cuda
