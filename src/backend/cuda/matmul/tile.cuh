// What the matmul kernels share: finding an item and storing its outputs.
#pragma once

#include <type_traits>

#include "backend/cuda/matmul/kernel.h"
#include "backend/cuda/matmul/weight_formats.cuh"
#include "backend/cuda/ops/activation.cuh"
#include "backend/cuda/runtime/barriers.cuh"

namespace stretto::cuda {

// A thread's part of a tile. [j][i] is weight row 2 * (thread / 4) + i / 2 with row 8 * j + 2 * (thread % 4) + i % 2.
template <int kRows>
struct SumsOf {
  using Type = float[kRows / 8][4];  // CUDA 12.0's compiler crashes on an alias template with this bound.
};
template <int kRows>
using Sums = typename SumsOf<kRows>::Type;

// A barrier that leaves out any warps that only copy.
__device__ __forceinline__ void sync_tile_threads() { sync_threads<kTileThreads>(1); }

__device__ __forceinline__ int first_row_of_thread() { return 2 * (threadIdx.x % 4); }

struct Item {
  int tile = 0;  // Of the weights, counted through the whole bank.
  int first_row = 0;
  int rows = 0;  // 0 ends a block's work.
  int first_split = 0;
  int end_split = 0;
  int first_block = 0;
  int end_block = 0;
};

// Items that read the same weights are near each other, so that L2 serves all but one.
template <int kRows>
__device__ __forceinline__ Item item_at(const MatmulParams& matmul, unsigned index) {
  const unsigned whole = matmul.k_parts > 1 ? index / matmul.k_parts : index;
  const int splits = matmul.k_parts == 1 ? matmul.weights.splits : matmul.k_parts == matmul.weights.splits ? 1 : 2;
  const int first_split = (index - whole * matmul.k_parts) * splits;
  const int first_row = whole % matmul.row_tiles * kRows;
  return {static_cast<int>(whole / matmul.row_tiles),
          first_row,
          min(kRows, matmul.x.count - first_row),
          first_split,
          first_split + splits,
          matmul.split_starts[first_split],
          matmul.split_starts[first_split + splits]};
}

// A block goes through its length of stream-K backwards. The sums that it sends are then ready early, and those that
// it waits for are needed late. Blocks that run side by side also stay at the same columns, which L2 needs.
template <int kRows>
__device__ __forceinline__ Item streamed_item(const MatmulParams& matmul, unsigned cluster, unsigned clusters,
                                              int turn) {
  const unsigned lengths = count_lengths(matmul.weights);
  const unsigned all = (count_items(matmul) - matmul.dealt_items) * lengths;
  const int first = cluster * all / clusters;
  const int end = (cluster + 1) * all / clusters;
  const int index = static_cast<int>((end - 1) / lengths) - turn;
  const int start = index * static_cast<int>(lengths);
  if (start + static_cast<int>(lengths) <= first) return {};
  Item item = item_at<kRows>(matmul, matmul.dealt_items + index);
  const int from = max(first - start, 0);
  const int to = min(end - start, static_cast<int>(lengths));
  if (matmul.weights.splits == 1) {
    item.first_block = from * kGroupBlocks;
    item.end_block = min(to * kGroupBlocks, item.end_block);
  } else {
    // The sums that come stand for the split before, of which no block is left.
    item.first_split = max(from - 1, 0);
    item.end_split = to;
    item.first_block = matmul.split_starts[from];
    item.end_block = matmul.split_starts[to];
  }
  return item;
}

// What this block of threads does in its `turn`, counted from 0. Only kWideOnHopper has stream-K and clusters.
template <int kRows, bool kWideOnHopper = false>
__device__ __forceinline__ Item find_item(const MatmulParams& matmul, int turn) {
  const int shift = kWideOnHopper ? matmul.cluster_shift : 0;
  const unsigned cluster = blockIdx.x >> shift;
  const unsigned clusters = gridDim.x >> shift;
  Item item;
  if (const int index = turn * clusters + cluster; index < matmul.dealt_items) {
    item = item_at<kRows>(matmul, index);
  } else if (kWideOnHopper && matmul.dealt_items < count_items(matmul)) {
    item = streamed_item<kRows>(matmul, cluster, clusters, turn - matmul.dealt_items / clusters);
  }
  item.tile = item.tile << shift | (blockIdx.x & shift);
  return item;
}

__device__ __forceinline__ const std::byte* block_data(const PackedMatrix& weights, int tile, int block) {
  return weights.data + (static_cast<int64_t>(tile) * weights.blocks + block) * weights.block_bytes;
}

template <int kRows, class Visit>
__device__ __forceinline__ void for_each_sum(Visit visit) {
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) visit(i / 4, i % 4);
}

// The factors on this thread's two weight rows.
__device__ __forceinline__ float2 load_row_scales(const PackedMatrix& weights, int tile) {
  if (weights.row_scales == nullptr) return {1, 1};
  return reinterpret_cast<const float2*>(weights.row_scales)[tile * (kTileRows / 2) + threadIdx.x / 4];
}

// L2 does the addition, which spares the thread a wait for the old value. Each output has one writer, so no order
// varies.
__device__ __forceinline__ void add_in_memory(float* to, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
}

__device__ __forceinline__ void add_in_memory(float* to, float first, float second) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 10 + __CUDACC_VER_MINOR__ > 120
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(first), "f"(second) : "memory");
#else
  add_in_memory(to, first);
  add_in_memory(to + 1, second);
#endif
}

// Writes the sums of the thread's first weight row to `column`, and if kPaired those of its second to the next.
template <int kRows, bool kPaired>
__device__ __forceinline__ void store_columns(const MatmulParams& matmul, const Item& item, int column,
                                              const Sums<kRows>& sums) {
  if (column >= matmul.weights.outputs) return;
  const int first = first_row_of_thread();
  const int rows = item.rows - first;
  const int64_t stride = matmul.out.stride;
  const auto row = [](int i) { return i / 2 * 8 + i % 2; };
  if (matmul.out.element == Element::kBf16) {
    uint16_t* out = row_of<uint16_t>(matmul.out, item.first_row + first) + column;
    using Stored = std::conditional_t<kPaired, uint32_t, uint16_t>;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const uint32_t pair = pack_bf16(sums[i / 2][i % 2], kPaired ? sums[i / 2][2 + i % 2] : 0.0F);
      if (row(i) < rows) *reinterpret_cast<Stored*>(out + row(i) * stride) = static_cast<Stored>(pair);
    }
    return;
  }
  float* out = row_of<float>(matmul.out, item.first_row + first) + column;
  const auto for_each_row = [&](auto write) {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      if (row(i) < rows) write(out + row(i) * stride, sums[i / 2][i % 2], sums[i / 2][2 + i % 2]);
    }
  };
  if (matmul.accumulate) {
    for_each_row([](float* to, float a, float b) { kPaired ? add_in_memory(to, a, b) : add_in_memory(to, a); });
  } else if constexpr (kPaired) {
    for_each_row([](float* to, float a, float b) { *reinterpret_cast<float2*>(to) = {a, b}; });
  } else {
    for_each_row([](float* to, float a, float /*b*/) { *to = a; });
  }
}

// A gated thread has one output for each two rows. Transposing each 8 x 8 of them gives it two neighbours in one row.
template <int kRows>
__device__ __forceinline__ void store_gated_pairs(const MatmulParams& matmul, const Item& item,
                                                  const Sums<kRows>& sums) {
  const int lane = threadIdx.x % kWarpSize;
  const int column = item.tile % matmul.weights.tiles * (kTileRows / 2) + threadIdx.x / kWarpSize * 8 + lane % 4 * 2;
  const int rows = column < matmul.weights.outputs ? item.rows - lane / 4 : 0;
  uint16_t* out = row_of<uint16_t>(matmul.out, item.first_row + lane / 4) + column;
  __syncwarp();
#pragma unroll
  for (int j = 0; j < kRows / 8; ++j, out += int64_t{8} * matmul.out.stride) {
    uint32_t pair = pack_bf16(sums[j][0], sums[j][1]);
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    if (8 * j < rows) *reinterpret_cast<uint32_t*>(out) = pair;
  }
}

template <int kRows>
__device__ __forceinline__ void store_outputs(const MatmulParams& matmul, const Item& item, float2 row_scales,
                                              Sums<kRows>& sums) {
  const PackedMatrix& weights = matmul.weights;
  const int weight_row = item.tile % weights.tiles * kTileRows + threadIdx.x / 4 * 2;
  const float first_scale = weights.gated ? row_scales.x : row_scales.x * matmul.scale;
  const float second_scale = row_scales.y * matmul.scale;
#pragma unroll
  for (int i = 0; i < kRows / 4; ++i) {
    sums[i / 2][i % 2] *= first_scale;
    sums[i / 2][2 + i % 2] *= second_scale;
  }
  if (weights.gated) {
    const Activator activator(weights.activation);
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) sums[i / 2][i % 2] = activator(sums[i / 2][i % 2]) * sums[i / 2][2 + i % 2];
    if (matmul.paired_out) return store_gated_pairs<kRows>(matmul, item, sums);
  }
  if (matmul.paired_out) return store_columns<kRows, true>(matmul, item, weight_row, sums);
#pragma unroll 1
  for (int second = 0;; ++second) {
    store_columns<kRows, false>(matmul, item, weights.gated ? weight_row / 2 : weight_row + second, sums);
    if (weights.gated || second == 1) break;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) sums[i / 2][i % 2] = sums[i / 2][2 + i % 2];
  }
}

}  // namespace stretto::cuda
