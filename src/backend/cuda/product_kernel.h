// What the product kernels are told, and how to find them.
#pragma once

#include <cuda.h>

#include <algorithm>

#include "backend/cuda/product.h"

namespace stretto::cuda {

// The first blocks that the next product reads. Brought to L2 as this one ends, they keep memory busy in between.
struct Lookahead {
  const std::byte* data = nullptr;
  int items = 0;  // Each is one split of one tile.
  int depth = 0;  // Blocks of each.
  int blocks = 0;
  int block_bytes = 0;
  int splits = 1;
  int padding = 0;  // Spelled out, since launches are compared by their bytes.
};

// Blocks of threads take items in turn. An item is a tile of weights times a tile of rows: over all the matrix's
// splits, or over one if the product is `spread`. Either way the splits are added in order, so the bits are the same.
struct Product {
  Lookahead next;  // First, where LaunchList::amend_marked writes.
  PackedMatrix weights;
  Rows x;
  Rows out;
  RowGroups groups;  // If present, these are the tiles of rows.
  int row_tiles = 0;
  float scale = 1;
  bool accumulate = false;
  bool paired_out = false;  // Whether neighbouring outputs can be stored as one.
  bool spread = false;
  float* partials = nullptr;  // A tile of sums for each block of threads; in Queue::counters if spread.
  int stages = 0;             // Blocks in shared memory.
  bool reads_once = false;    // Whether L2 should drop the weights first.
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

inline constexpr int kMaxSpreadRows = 128;

// Whether the sum of earlier splits stays in registers. Other widths lack the room, and keep it in `partials`.
constexpr bool holds_totals(int tile_rows) { return tile_rows == 128; }

// The rows of x in one copy. The copy engine is slow to fill in rows that do not exist.
constexpr int box_rows(const Rows& x, int tile_rows) { return std::min(x.count, tile_rows); }

inline constexpr int kSm80TileRows[] = {16, 32, 128};
constexpr int sm80_stages(int tile_rows) { return tile_rows <= 32 ? 4 : 3; }
ProductKernel<Product> sm80_product_kernel(Packing packing, int tile_rows);

inline constexpr int kSm90TileRows[] = {8, 16, 32, 64, 128, 256};
inline constexpr int kSm90BarrierBytes = 16;  // For each stage.
ProductKernel<Product, CUtensorMap> sm90_product_kernel(Packing packing, int tile_rows);

}  // namespace stretto::cuda
