// What the matmul kernels are told, and how to find them.
#pragma once

#include <cuda.h>

#include <algorithm>

#include "backend/cuda/matmul/matmul.h"

namespace stretto::cuda {

// Blocks of threads take items in turn. An item is a tile of weights times a tile of rows: over all the matrix's
// splits, or over one if the matmul is `split_k`. Either way the splits are added in order, so the bits are the same.
struct MatmulParams {
  PackedMatrix weights;
  Rows x;
  Rows out;
  RowGroups groups;  // If present, these are the tiles of rows.
  int row_tiles = 0;
  float scale = 1;
  bool accumulate = false;
  bool paired_out = false;  // Whether neighbouring outputs can be stored as one.
  bool split_k = false;
  float* partials = nullptr;  // A tile of sums for each block of threads; in Queue::counters with split-K.
  int box_rows = 0;           // Of x in one copy. The copy engine is slow to fill in rows that do not exist.
  int stages = 0;             // Blocks in shared memory.
  bool reads_once = false;    // Whether L2 should drop the weights first.
  bool lanes_free = false;    // Whether every lane frees a stage, rather than one for its warp.
};

// A stage of shared memory holds a block of weights and then a block of x, each aligned for its swizzle.
constexpr int weight_stage_bytes(int block_bytes) { return round_up(block_bytes, 1024); }
constexpr int stage_bytes(int block_bytes, int tile_rows) {
  return weight_stage_bytes(block_bytes) + tile_rows * kBlockColumns * 2;
}

template <class... Parameters>
struct MatmulKernel {
  void (*function)(Parameters...) = nullptr;
  int threads = 0;
};

inline constexpr int kMaxPairedRows = 32;  // Up to here the registers hold two blocks of threads.
inline constexpr int kMaxNarrowRows = 72;  // Up to here a matmul waits for memory rather than for the tensor cores.
inline constexpr int kMaxSplitKRows = 192;

// Whether the sum of earlier splits stays in registers. Other widths lack the room, and keep it in `partials`.
constexpr bool holds_totals(int tile_rows) { return tile_rows == 128; }

inline constexpr int kSm80TileRows[] = {16, 32, 128};
constexpr int sm80_stages(int tile_rows) { return tile_rows <= 32 ? 4 : 3; }
MatmulKernel<MatmulParams> sm80_matmul_kernel(Packing packing, int tile_rows);

// 72 is for the largest draft tree, whose root makes it 65 rows.
inline constexpr int kSm90TileRows[] = {8, 16, 32, 64, 72, 128, 192, 256};
inline constexpr int kSm90MinStages = 3;      // A warp holds two while it waits for the next.
inline constexpr int kSm90BarrierBytes = 16;  // For each stage.
constexpr int ring_bytes(const MatmulParams& matmul, int tile_rows) {
  return matmul.stages * (stage_bytes(matmul.weights.block_bytes, tile_rows) + kSm90BarrierBytes);
}

// Narrow tiles that have an SM to themselves. Only sm_90 has them.
constexpr bool is_lone_narrow(int tile_rows) { return tile_rows > kMaxPairedRows && tile_rows <= kMaxNarrowRows; }

// Each split of a split-K tile finishes a share of its rows. Where there is room, a block keeps its own part of its
// share behind the ring, and spares L2 that traffic.
constexpr int max_share_rows(int tile_rows) { return round_up(tile_rows / 2, 8); }
constexpr bool keeps_own_share(int tile_rows) { return is_lone_narrow(tile_rows); }

MatmulKernel<MatmulParams, CUtensorMap> sm90_matmul_kernel(Packing packing, int tile_rows);

}  // namespace stretto::cuda
