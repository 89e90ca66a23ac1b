// What the matmul kernels share: finding an item, adding its splits and storing its outputs.
#pragma once

#include <type_traits>

#include "backend/cuda/matmul/kernel.h"
#include "backend/cuda/matmul/weight_formats.cuh"
#include "backend/cuda/ops/activation.cuh"
#include "backend/cuda/runtime/mail.cuh"

namespace stretto::cuda {

// A thread's part of a tile. [j][i] is weight row 2 * (thread / 4) + i / 2 with row 8 * j + 2 * (thread % 4) + i % 2.
template <int kRows>
struct SumsOf {
  using Type = float[kRows / 8][4];  // CUDA 12.0's compiler crashes on an alias template with this bound.
};
template <int kRows>
using Sums = typename SumsOf<kRows>::Type;

// A barrier that leaves out any warps that only copy.
__device__ __forceinline__ void sync_tile_threads() { asm volatile("bar.sync 1, %0;" ::"n"(kTileThreads) : "memory"); }

struct Item {
  int tile;  // Of the weights, counted through the whole bank.
  int first_row;
  int rows;
  int first_split;
  int end_split;
};

__device__ __forceinline__ int count_items(const MatmulParams& matmul) {
  return matmul.row_tiles * matmul.weights.tiles * (matmul.split_k ? matmul.weights.splits : 1);
}

// Items that read the same weights are near each other, so that L2 serves all but one.
template <int kRows>
__device__ __forceinline__ Item find_item(const MatmulParams& matmul, int index) {
  const PackedMatrix& weights = matmul.weights;
  const int pair = matmul.split_k ? index / weights.splits : index;
  const int first_split = matmul.split_k ? index % weights.splits : 0;
  const int first_row = pair % matmul.row_tiles * kRows;
  const int rows = min(kRows, matmul.x.count - first_row);
  return {pair / matmul.row_tiles, first_row, rows, first_split, matmul.split_k ? first_split + 1 : weights.splits};
}

__device__ __forceinline__ const std::byte* block_data(const PackedMatrix& weights, int tile, int block) {
  return weights.data + (static_cast<int64_t>(tile) * weights.blocks + block) * weights.block_bytes;
}

template <int kRows>
__device__ __forceinline__ float4* saved_tile(const MatmulParams& matmul, int block) {
  return reinterpret_cast<float4*>(matmul.partials) + block * (kRows / 8) * kTileThreads + threadIdx.x;
}

// The sum of a block's earlier splits, which only the thread that saved it reads.
template <int kRows>
__device__ __forceinline__ void save_sums(const Sums<kRows>& sums, int rows, float4* to) {
#pragma unroll
  for (int j = 0; j < kRows / 8; ++j) {
    if (8 * j < rows) __stcg(to + j * kTileThreads, {sums[j][0], sums[j][1], sums[j][2], sums[j][3]});
  }
}

__device__ __forceinline__ void add(float (&sums)[4], float4 values) {
  sums[0] += values.x;
  sums[1] += values.y;
  sums[2] += values.z;
  sums[3] += values.w;
}

// Loads go in batches of one size, so that a batch waits for L2 once.
constexpr int batch_size(int loads, int most) { return loads % most == 0 ? most : batch_size(loads, most - 1); }

template <int kRows>
__device__ __forceinline__ void add_saved_sums(Sums<kRows>& sums, int rows, const float4* from) {
  constexpr int kBatch = batch_size(kRows / 8, kRows <= kMaxNarrowRows ? 4 : 16);
#pragma unroll
  for (int first = 0; first < kRows / 8; first += kBatch) {
    float4 saved[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (8 * (first + i) < rows) saved[i] = __ldcg(from + (first + i) * kTileThreads);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) add(sums[first + i], saved[i]);
  }
}

// The runs of 8 rows that this block finishes itself. With `keeps_own_share` its sums for them wait in shared memory.
struct OwnShare {
  uint4* sums = nullptr;
  int first_run = 0;
  unsigned runs = 0;
  int split = -1;
};

template <int kRows>
__device__ __forceinline__ void send_sums(const Sums<kRows>& sums, int rows, float4* to, const OwnShare& own) {
#pragma unroll
  for (int j = 0; j < kRows / 8; ++j) {
    const uint4 bits = to_mail(float4{sums[j][0], sums[j][1], sums[j][2], sums[j][3]});
    if (const unsigned run = j - own.first_run; run < own.runs) {
      own.sums[run * kTileThreads] = bits;
    } else if (8 * j < rows) {
      store_relaxed(to + j * kTileThreads, bits);
    }
  }
}

// Waits for the first rows of the tiles of `count` blocks, adds them in order, and leaves zeros.
template <int kRows, int kTileRuns>
__device__ __forceinline__ void add_sent_sums(Sums<kRows>& sums, int rows, float4* from, int count, OwnShare own) {
  constexpr int kRuns = kRows / 8;
  constexpr int kTiles = kRows > 24 ? 2 : 4;  // As many as there are registers for.
  constexpr int kBatch = kTiles * kRuns;
#pragma unroll 1
  for (; count > 0; count -= kTiles, own.split -= kTiles, from += kTiles * kTileRuns * kTileThreads) {
    const auto is_own = [&](int i) { return own.runs > 0 && i / kRuns == own.split; };
    const auto present = [&](int i) { return i / kRuns < count && !is_own(i) && 8 * (i % kRuns) < rows; };
    const auto place = [&](int i) { return from + (i / kRuns * kTileRuns + i % kRuns) * kTileThreads; };
    uint4 sent[kBatch];
    for (uint32_t least = 0; __any_sync(kAllLanes, least == 0);) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sent[i] = present(i) ? load_relaxed(place(i)) : to_mail(float4{});
      least = ~0U;
      for (const uint4& bits : sent) least = min(least, least_word(bits));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (present(i)) store_relaxed(place(i), {});
      if (is_own(i) && 8 * (i % kRuns) < rows) sent[i] = own.sums[i % kRuns * kTileThreads];
      add(sums[i % kRuns], from_mail(sent[i]));
    }
  }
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
  const int first = 2 * (threadIdx.x % 4);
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

struct KeepSums {
  template <class AnySums>
  __device__ void operator()(const Item& /*item*/, AnySums& /*sums*/) const {}
};

// The splits of a split-K tile are neighbouring blocks of threads, which start together. Each sends its sums to all,
// and finishes a share of the rows.
template <int kRows, class Finish = KeepSums>
__device__ __forceinline__ void finish_split_k(const MatmulParams& matmul, Item item, float2 row_scales,
                                               const Sums<kRows>& sums, Finish finish = {}) {
  const int first_of_thread = 2 * (threadIdx.x % 4);
  const int share_runs = ceil_div(ceil_div(item.rows, 8), matmul.weights.splits);
  const int first_run = item.first_split * share_runs;
  OwnShare own;
  if (keeps_own_share(kRows) && matmul.share_offset > 0) {
    extern __shared__ __align__(1024) std::byte shared[];
    own = {reinterpret_cast<uint4*>(shared + matmul.share_offset) + threadIdx.x, first_run,
           static_cast<unsigned>(share_runs), item.first_split};
  }
  send_sums<kRows>(sums, item.rows - first_of_thread, saved_tile<kRows>(matmul, blockIdx.x), own);

  item.first_row += 8 * first_run;
  item.rows = min(item.rows - 8 * first_run, 8 * share_runs);
  if (item.rows <= 0) return;
  constexpr int kShareRows = max_share_rows(kRows);
  Sums<kShareRows> share = {};
  float4* const sent = saved_tile<kRows>(matmul, blockIdx.x - item.first_split) + first_run * kTileThreads;
  add_sent_sums<kShareRows, kRows / 8>(share, item.rows - first_of_thread, sent, matmul.weights.splits, own);
  finish(item, share);
  store_outputs<kShareRows>(matmul, item, row_scales, share);
}

// Calls multiply(blocks, sums) for each of the item's splits, adds the splits, calls finish(item, sums) for the rows
// that this block stores, and stores them.
template <int kRows, class Multiply, class Finish = KeepSums>
__device__ __forceinline__ void run_item(const MatmulParams& matmul, const Item& item, Multiply multiply,
                                         Finish finish = {}) {
  const PackedMatrix& weights = matmul.weights;
  const float2 row_scales = load_row_scales(weights, item.tile);
  Sums<kRows> sums;
  Sums<kRows> totals = {};
  for (int split = item.first_split;; ++split) {
    for_each_sum<kRows>([&](int j, int i) { sums[j][i] = 0; });
    multiply(matmul.split_starts[split + 1] - matmul.split_starts[split], sums);
    if constexpr (holds_totals(kRows)) {
      for_each_sum<kRows>([&](int j, int i) { totals[j][i] = sums[j][i] += totals[j][i]; });
    } else if (split > item.first_split) {
      add_saved_sums<kRows>(sums, item.rows, saved_tile<kRows>(matmul, blockIdx.x));
    }
    if (split + 1 == item.end_split) break;
    if constexpr (!holds_totals(kRows)) save_sums<kRows>(sums, item.rows, saved_tile<kRows>(matmul, blockIdx.x));
  }
  if (kRows <= kMaxSplitKRows && matmul.split_k) {
    finish_split_k<kRows>(matmul, item, row_scales, sums, finish);
  } else {
    finish(item, sums);
    store_outputs<kRows>(matmul, item, row_scales, sums);
  }
  __syncwarp();
}

}  // namespace stretto::cuda
