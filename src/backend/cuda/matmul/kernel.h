// What the matmul kernels are told, and how to find them.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <iterator>

#include "backend/cuda/matmul/matmul.h"

namespace stretto::cuda {

// Which kernels a matmul runs. It never depends on the number of rows.
enum class Kernels : uint8_t { kSm80, kSm90, kSm90Fp8 };

// Splits cost time when rows are many, so there are no more than it takes to make them short.
inline constexpr int kMaxSplits = 4;

// The first block of weights in a split. No group of columns lies in two splits.
constexpr int split_start(int blocks, int splits, int split) {
  return std::min(split * ceil_div(blocks, kGroupBlocks) / splits * kGroupBlocks, blocks);
}

// Blocks of threads take items in turn. An item is a tile of weights times a tile of rows. Two kinds of matmul cut
// items along the inputs, so as to keep every SM busy, and both give the bits of uncut items:
//
// With split-K, there are too few items. `k_parts` neighbouring blocks take one or two splits each at the same time,
// and the splits are then added in order.
//
// With stream-K, the last wave of items would be partly empty. So the last two waves are laid end to end and cut into
// equal lengths, one for each block. A block that stops within an item sends its sums to the next, which goes on.
//
// On Hopper, a matmul of many rows runs in clusters of two, which spares L2 a third of its traffic. A cluster takes an
// item of two neighbouring tiles of weights, one for each block, and the blocks take turns to copy x to both.
struct MatmulParams {
  PackedMatrix weights;
  Rows x;
  Rows out;
  const float* x_scales = nullptr;        // If present, `x` is an Fp8Rows and these are its scales.
  int split_starts[kMaxSplits + 1] = {};  // The first block of weights in each split, and then the end.
  int row_tiles = 0;
  float scale = 1;
  bool accumulate = false;
  bool paired_out = false;  // Whether neighbouring outputs can be stored as one.
  int k_parts = 1;
  int cluster_shift = 0;      // 1 for clusters of two.
  int dealt_items = 0;        // Those that are taken in turn, which with stream-K is not all.
  float* partials = nullptr;  // A tile of sums for each block of threads.
  float* mail = nullptr;      // Queue::counters, for the tiles of sums that blocks send each other.
  int stages = 0;             // Of the ring in shared memory.
  int stage_bytes = 0;
  int x_offset = 0;         // Within a stage.
  int share_offset = 0;     // Of a split-K block's own share in shared memory; 0 if there is no room for it.
  int inbox_offset = 0;     // In shared memory; 0 if split-K uses the mail.
  bool reads_once = false;  // Whether L2 should drop the weights first.
  bool lanes_free = false;  // Whether every lane frees a stage, rather than one for its warp.
};

// With clusters, an item is the work of both blocks.
constexpr int count_items(const MatmulParams& matmul) {
  return matmul.row_tiles * (matmul.weights.tiles >> matmul.cluster_shift) * matmul.k_parts;
}

// In how many lengths stream-K may cut an item: its splits, or else its groups of columns.
constexpr int count_lengths(const PackedMatrix& weights) {
  return weights.splits > 1 ? weights.splits : ceil_div(weights.blocks, kGroupBlocks);
}

// A stage holds one or two blocks of weights and then the same columns of x, aligned for their swizzle.
inline constexpr int kSwizzleBytes = 1024;
inline constexpr int kStageBarrierBytes = 16;  // The two barriers of each stage, which follow the ring.

template <class... Parameters>
struct MatmulKernel {
  void (*function)(Parameters...) = nullptr;
  int threads = 0;
};

inline constexpr int kMaxPairedRows = 32;  // Up to here the registers hold two blocks of threads.
inline constexpr int kMaxNarrowRows = 72;  // Up to here a matmul waits for memory rather than for the tensor cores.
inline constexpr int kMaxSplitKRows = 224;

// Only these have stream-K and clusters. Narrow tiles wait for memory, which a partly empty wave keeps just as busy.
constexpr bool is_wide(int tile_rows) { return tile_rows > kMaxNarrowRows; }

// For how many of a tile's rows the sum of earlier splits stays in registers. The others lack the room, and keep it in
// `partials`. The widest tile has some to spare for BF16 weights, which need no decoding, since it never uses split-K.
constexpr int held_rows(Kernels kernels, Packing packing, int tile_rows) {
  if (kernels == Kernels::kSm80 || !is_wide(tile_rows)) return 0;
  if (packing == Packing::kBf16 && tile_rows > kMaxSplitKRows) return tile_rows / 2;
  return tile_rows <= (kernels == Kernels::kSm90 ? 136 : 96) ? tile_rows : 0;
}

// Narrow tiles that have an SM to themselves on sm_90.
constexpr bool is_lone_narrow(int tile_rows) { return tile_rows > kMaxPairedRows && !is_wide(tile_rows); }

// Each split of a split-K tile finishes a share of its rows. Where there is room, a block keeps its own part of its
// share behind the ring, and spares L2 that traffic.
constexpr int max_share_rows(int tile_rows) { return round_up(tile_rows / 2, 8); }
constexpr bool keeps_own_share(int tile_rows) { return is_lone_narrow(tile_rows); }

// On Hopper the parts of a narrow split-K tile may make a cluster. They then write their sums to an inbox in each
// other's shared memory, which is nearly a microsecond sooner than through L2.
constexpr bool may_use_inbox(Kernels kernels, int tile_rows) {
  return kernels != Kernels::kSm80 && !is_wide(tile_rows);
}
inline constexpr int kInboxBarrierBytes = 16;

inline constexpr int kMinStages = 3;  // A warp holds two while it waits for the next.

// The widths of tiles are close enough that one more row never costs much. 72 is for the largest draft tree, whose root
// makes it 65 rows.
inline constexpr int kSm80TileRows[] = {8, 16, 32, 48, 72, 96, 128};
inline constexpr int kSm90TileRows[] = {8, 16, 32, 64, 72, 88, 112, 128, 136, 160, 176, 192, 208, 224, 256};
inline constexpr int kFp8TileRows[] = {8, 16, 32, 64, 72, 96, 128, 144, 192, 256};

// Calls visit.template operator()<tile_rows>(), for a width among kChoices.
template <const auto& kChoices, size_t kIndex = 0, class Visit>
auto with_tile_rows(int tile_rows, Visit visit) {
  if constexpr (kIndex + 1 < std::size(kChoices)) {
    if (tile_rows != kChoices[kIndex]) return with_tile_rows<kChoices, kIndex + 1>(tile_rows, visit);
  }
  return visit.template operator()<kChoices[kIndex]>();
}

inline constexpr int kMaxSm80PairedRows = 48;  // As kMaxPairedRows, for these kernels.

// A small block of weights is too little work for a barrier of its own, so a stage takes two where they fit.
constexpr int sm80_stage_blocks(Packing packing, int tile_rows) {
  return tile_rows <= (code_bits(packing) == 4 ? kMaxNarrowRows : code_bits(packing) == 8 ? kMaxPairedRows : 0) ? 2 : 1;
}

MatmulKernel<MatmulParams> sm80_matmul_kernel(Packing packing, int tile_rows);

// The copy engine is slow to fill in rows that do not exist, so the last tile of x has a map whose box is its own size.
struct RowMaps {
  CUtensorMap whole;
  CUtensorMap last;
};

using Sm90Kernel = MatmulKernel<MatmulParams, RowMaps>;

// Each of these has a source file of its own, since they take long to compile.
Sm90Kernel sm90_float_kernel(Packing packing, int tile_rows);
Sm90Kernel sm90_affine_kernel(Packing packing, int tile_rows);
Sm90Kernel sm90_fp8_kernel(int tile_rows);

// Rows rounded to FP8, each with a scale. `codes` counts two codes as one BF16 element, which makes 128 columns the
// same 128 bytes to the copy engine as a block's 64 columns of BF16.
struct Fp8Rows {
  Rows codes;
  float* scales = nullptr;
};

inline Fp8Rows take_fp8_rows(Workspace& workspace, const Rows& x) {
  const int columns = round_up(x.width, kGroupColumns);
  return {workspace.take_rows(x.count, columns / 2, Element::kBf16), workspace.take<float>(x.count)};
}

Fp8Rows round_to_fp8(Queue& queue, Workspace& workspace, const Rows& x);

}  // namespace stretto::cuda
