// What the product kernels share: finding an item, adding its splits and storing its outputs.
#pragma once

#include <algorithm>
#include <type_traits>

#include "backend/cuda/activation.cuh"
#include "backend/cuda/product_kernel.h"
#include "backend/cuda/weight_formats.cuh"

namespace stretto::cuda {

// A thread's part of a tile. [j][i] is weight row 2 * (thread / 4) + i / 2 with row 8 * j + 2 * (thread % 4) + i % 2.
template <int kRows>
using Sums = float[kRows / 8][4];

struct Item {
  int index;
  int tile;  // Of the weights, counted through the whole bank.
  int first_row;
  int rows;
  int first_split;
  int end_split;
};

__device__ __forceinline__ int count_items(const Product& product) {
  const int row_tiles = product.groups.groups != nullptr ? *product.groups.count : product.row_tiles;
  return row_tiles * product.weights.tiles * (product.spread ? product.weights.splits : 1);
}

// Items that read the same weights are near each other, so that L2 serves all but one.
template <int kRows>
__device__ __forceinline__ Item find_item(const Product& product, int index) {
  const PackedMatrix& weights = product.weights;
  if (product.groups.groups != nullptr) {
    const RowGroup group = product.groups.groups[index / weights.tiles];
    return {index, group.matrix * weights.tiles + index % weights.tiles, group.first_row, group.rows, 0, 1};
  }
  const int pair = product.spread ? index / weights.splits : index;
  const int first_split = product.spread ? index % weights.splits : 0;
  const int first_row = pair % product.row_tiles * kRows;
  const int rows = min(kRows, product.x.count - first_row);
  return {
      index, pair / product.row_tiles, first_row, rows, first_split, product.spread ? first_split + 1 : weights.splits};
}

__device__ __forceinline__ int split_start(const PackedMatrix& weights, int split) {
  return split * weights.blocks / weights.splits;
}

__device__ __forceinline__ const std::byte* block_data(const PackedMatrix& weights, int tile, int block) {
  return weights.data + (static_cast<int64_t>(tile) * weights.blocks + block) * weights.block_bytes;
}

template <int kRows>
__device__ __forceinline__ void clear(Sums<kRows>& sums) {
#pragma unroll
  for (int j = 0; j < kRows / 8; ++j) sums[j][0] = sums[j][1] = sums[j][2] = sums[j][3] = 0;
}

template <int kRows>
__device__ __forceinline__ float4* partial_sums(const Product& product, int slot) {
  return reinterpret_cast<float4*>(product.partials) + static_cast<int64_t>(slot) * (kRows / 8) * kTileThreads +
         threadIdx.x;
}

template <int kRows>
__device__ __forceinline__ void save_sums(const Sums<kRows>& sums, int rows, float4* to) {
#pragma unroll
  for (int j = 0; j < kRows / 8; ++j) {
    if (8 * j < rows) __stcg(to + j * kTileThreads, {sums[j][0], sums[j][1], sums[j][2], sums[j][3]});
  }
}

// Adds `count` saved tiles in order. Loads go in batches, so that a batch waits for L2 once.
template <int kRows>
__device__ __forceinline__ void add_saved_sums(Sums<kRows>& sums, int rows, const float4* from, int count) {
  constexpr int kLoads = 8;
  constexpr int kRuns = std::min(kRows / 8, kLoads);
  constexpr int kTiles = kLoads / kRuns;
#pragma unroll 1
  for (int tile = 0; tile < count; tile += kTiles) {
#pragma unroll
    for (int run = 0; run < kRows / 8; run += kRuns) {
      float4 saved[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int j = run + i % kRuns;
        const bool present = tile + i / kRuns < count && 8 * j < rows;
        saved[i] = present ? __ldcg(from + ((tile + i / kRuns) * (kRows / 8) + j) * kTileThreads) : float4{};
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        float(&sum)[4] = sums[run + i % kRuns];
        sum[0] += saved[i].x;
        sum[1] += saved[i].y;
        sum[2] += saved[i].z;
        sum[3] += saved[i].w;
      }
    }
  }
}

// Whether this warp is the last of `expected` to arrive; it then sees what the others wrote before they did.
__device__ __forceinline__ bool arrives_last(int* counter, int expected) {
  unsigned arrived = 0;
  __syncwarp();
  if (threadIdx.x % kWarpSize == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(arrived)
                 : "l"(counter), "r"(expected - 1)
                 : "memory");
  }
  __syncwarp();
  return __shfl_sync(kAllLanes, arrived, 0) == expected - 1;
}

// Takes the sums of one split. Returns true if `sums` now holds those of all.
template <int kRows>
__device__ __forceinline__ bool fold_split(const Product& product, const Item& item, int split, Sums<kRows>& sums) {
  const int splits = product.weights.splits;
  if (splits == 1) return true;
  int slot = blockIdx.x;
  int saved = split > 0 ? 1 : 0;
  if (product.spread) {
    constexpr int kWarps = kTileThreads / kWarpSize;
    save_sums<kRows>(sums, item.rows, partial_sums<kRows>(product, item.index));
    slot = item.index - split;
    if (!arrives_last(product.counters + slot * kWarps + threadIdx.x / kWarpSize, splits)) return false;
    clear<kRows>(sums);
    saved = splits;
  }
  add_saved_sums<kRows>(sums, item.rows, partial_sums<kRows>(product, slot), saved);
  if (product.spread || split == splits - 1) return true;
  save_sums<kRows>(sums, item.rows, partial_sums<kRows>(product, slot));
  return false;
}

// The factors on this thread's two weight rows.
__device__ __forceinline__ float2 load_row_scales(const PackedMatrix& weights, int tile) {
  if (weights.row_scales == nullptr) return {1, 1};
  return reinterpret_cast<const float2*>(weights.row_scales)[tile * (kTileRows / 2) + threadIdx.x / 4];
}

// Writes the sums of the thread's first weight row to `column`, and if kPaired those of its second to the next.
template <int kRows, bool kPaired>
__device__ __forceinline__ void store_columns(const Product& product, const Item& item, int column,
                                              const Sums<kRows>& sums) {
  if (column >= product.weights.outputs) return;
  const int first = 2 * (threadIdx.x % 4);
  const int rows = item.rows - first;
  const int64_t stride = product.out.stride;
  const auto row = [](int i) { return i / 2 * 8 + i % 2; };
  if (product.out.element == Element::kBf16) {
    uint16_t* out = row_of<uint16_t>(product.out, item.first_row + first) + column;
    using Stored = std::conditional_t<kPaired, uint32_t, uint16_t>;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const uint32_t pair = pack_bf16(sums[i / 2][i % 2], kPaired ? sums[i / 2][2 + i % 2] : 0.0F);
      if (row(i) < rows) *reinterpret_cast<Stored*>(out + row(i) * stride) = static_cast<Stored>(pair);
    }
    return;
  }
  constexpr int kBatch = std::min(kRows / 4, kRows <= 64 ? 8 : 16);
  float* out = row_of<float>(product.out, item.first_row + first) + column;
#pragma unroll
  for (int batch = 0; batch < kRows / 4; batch += kBatch) {
    float2 before[kBatch] = {};
#pragma unroll
    for (int i = batch; i < batch + kBatch; ++i) {
      if (!product.accumulate || row(i) >= rows) continue;
      const float* from = out + row(i) * stride;
      before[i - batch] = kPaired ? *reinterpret_cast<const float2*>(from) : float2{*from, 0};
    }
#pragma unroll
    for (int i = batch; i < batch + kBatch; ++i) {
      if (row(i) >= rows) continue;
      const float2 value{before[i - batch].x + sums[i / 2][i % 2], before[i - batch].y + sums[i / 2][2 + i % 2]};
      if constexpr (kPaired) {
        *reinterpret_cast<float2*>(out + row(i) * stride) = value;
      } else {
        out[row(i) * stride] = value.x;
      }
    }
  }
}

template <int kRows>
__device__ __forceinline__ void store_outputs(const Product& product, const Item& item, float2 row_scales,
                                              Sums<kRows>& sums) {
  const PackedMatrix& weights = product.weights;
  const int weight_row = item.tile % weights.tiles * kTileRows + threadIdx.x / 4 * 2;
  const float first_scale = weights.gated ? row_scales.x : row_scales.x * product.scale;
  const float second_scale = row_scales.y * product.scale;
#pragma unroll
  for (int i = 0; i < kRows / 4; ++i) {
    sums[i / 2][i % 2] *= first_scale;
    sums[i / 2][2 + i % 2] *= second_scale;
  }
  if (weights.gated) {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      sums[i / 2][i % 2] = activate(weights.activation, sums[i / 2][i % 2]) * sums[i / 2][2 + i % 2];
    }
  }
  if (product.paired_out) return store_columns<kRows, true>(product, item, weight_row, sums);
#pragma unroll 1
  for (int second = 0;; ++second) {
    store_columns<kRows, false>(product, item, weights.gated ? weight_row / 2 : weight_row + second, sums);
    if (weights.gated || second == 1) break;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) sums[i / 2][i % 2] = sums[i / 2][2 + i % 2];
  }
}

// Calls visit.template operator()<packing>().
template <class Visit>
auto with_packing(Packing packing, Visit visit) {
  switch (packing) {
    case Packing::kFp8: return visit.template operator()<Packing::kFp8>();
    case Packing::kAffine4: return visit.template operator()<Packing::kAffine4>();
    case Packing::kAffine8: return visit.template operator()<Packing::kAffine8>();
    case Packing::kNvfp4: return visit.template operator()<Packing::kNvfp4>();
    default: return visit.template operator()<Packing::kBf16>();
  }
}

}  // namespace stretto::cuda
