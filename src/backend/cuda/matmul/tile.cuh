// What the matmul kernels share: finding an item, adding its splits and storing its outputs.
#pragma once

#include <type_traits>

#include "backend/cuda/matmul/kernel.h"
#include "backend/cuda/matmul/weight_formats.cuh"
#include "backend/cuda/ops/activation.cuh"
#include "backend/cuda/runtime/barriers.cuh"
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

// This thread's first four sums in one of an array of tiles.
template <int kRows>
__device__ __forceinline__ float4* tile_in(float* tiles, int index) {
  return reinterpret_cast<float4*>(tiles) + index * (kRows / 8) * kTileThreads + threadIdx.x;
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
  constexpr int kBatch = batch_size(kRows / 8, is_wide(kRows) ? 16 : 4);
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
__device__ __forceinline__ void send_sums(const Sums<kRows>& sums, int rows, float4* to, const OwnShare& own = {}) {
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
  constexpr int kTiles = kRows >= 96 ? 1 : kRows > 24 ? 2 : 4;  // As many as there are registers for.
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

struct KeepSums {
  template <class AnySums>
  __device__ void operator()(const Item& /*item*/, AnySums& /*sums*/) const {}
};

// With split-K, each split of a tile has its own place in the mail.
template <int kRows>
__device__ __forceinline__ float4* split_mail(const MatmulParams& matmul, int split) {
  return tile_in<kRows>(matmul.mail, blockIdx.x / matmul.k_parts * matmul.weights.splits + split);
}

// The parts of a split-K tile are neighbouring blocks of threads, which start together. Each sends its sums to all,
// and finishes a share of the rows. The first part's splits are already added up.
template <int kRows, class Finish = KeepSums>
__device__ __forceinline__ void finish_split_k(const MatmulParams& matmul, Item item, float2 row_scales,
                                               const Sums<kRows>& sums, Finish finish = {}) {
  const int first_of_thread = first_row_of_thread();
  const int added_splits = is_wide(kRows) ? item.end_split - item.first_split - 1 : 0;
  const int share_runs = ceil_div(ceil_div(item.rows, 8), matmul.k_parts);
  const int first_run = (item.first_split >> added_splits) * share_runs;
  OwnShare own;
  if (keeps_own_share(kRows) && matmul.share_offset > 0) {
    extern __shared__ __align__(1024) std::byte shared[];
    own = {reinterpret_cast<uint4*>(shared + matmul.share_offset) + threadIdx.x, first_run,
           static_cast<unsigned>(share_runs), item.first_split};
  }
  send_sums<kRows>(sums, item.rows - first_of_thread, split_mail<kRows>(matmul, item.end_split - 1), own);

  item.first_row += 8 * first_run;
  item.rows = min(item.rows - 8 * first_run, 8 * share_runs);
  if (item.rows <= 0) return;
  constexpr int kShareRows = max_share_rows(kRows);
  Sums<kShareRows> share = {};
  float4* const sent = split_mail<kRows>(matmul, added_splits) + first_run * kTileThreads;
  add_sent_sums<kShareRows, kRows / 8>(share, item.rows - first_of_thread, sent, matmul.weights.splits - added_splits,
                                       own);
  finish(item, share);
  store_outputs<kShareRows>(matmul, item, row_scales, share);
}

// Waits for the sums that the block before has sent with stream-K, and leaves zeros.
template <int kRows>
__device__ __forceinline__ void receive_sums(Sums<kRows>& sums, int rows, float4* from) {
  for (uint32_t least = 0; __any_sync(kAllLanes, least == 0);) {
    least = ~0U;
#pragma unroll
    for (int j = 0; j < kRows / 8; ++j) {
      const uint4 bits = 8 * j < rows ? load_relaxed(from + j * kTileThreads) : to_mail(float4{});
      least = min(least, least_word(bits));
      const float4 values = from_mail(bits);
      sums[j][0] = values.x, sums[j][1] = values.y, sums[j][2] = values.z, sums[j][3] = values.w;
    }
  }
#pragma unroll
  for (int j = 0; j < kRows / 8; ++j) {
    if (8 * j < rows) store_relaxed(from + j * kTileThreads, {});
  }
}

// Calls multiply(blocks, sums) for each of the item's splits, adds the splits, calls finish(item, sums) for the rows
// that this block stores, and stores them.
template <int kRows, bool kStreamK = false, class Multiply, class Finish = KeepSums>
__device__ __forceinline__ void run_item(const MatmulParams& matmul, const Item& item, Multiply multiply,
                                         Finish finish = {}) {
  const PackedMatrix& weights = matmul.weights;
  const float2 row_scales = load_row_scales(weights, item.tile);
  const bool split_k = kRows <= kMaxSplitKRows && matmul.k_parts > 1;
  // Splits are added in order, so a later part cannot add its own two.
  const bool adds = !is_wide(kRows) || !split_k || item.first_split == 0;
  const int own_rows = item.rows - first_row_of_thread();
  Sums<kRows> sums = {};
  Sums<kRows> totals = {};
  if (kStreamK && !split_k && item.first_block > 0) {
    receive_sums<kRows>(sums, own_rows, tile_in<kRows>(matmul.mail, blockIdx.x - (1 << matmul.cluster_shift)));
  }
  for (int split = item.first_split;; ++split) {
    int blocks = matmul.split_starts[split + 1] - matmul.split_starts[split];
    if constexpr (kStreamK) {
      blocks = min(matmul.split_starts[split + 1], item.end_block) - max(matmul.split_starts[split], item.first_block);
    }
    if (!kStreamK || blocks > 0) multiply(blocks, sums);
    if constexpr (holds_totals(kRows)) {
      for_each_sum<kRows>([&](int j, int i) { sums[j][i] += totals[j][i]; });
    } else if (adds && split > item.first_split) {
      add_saved_sums<kRows>(sums, item.rows, tile_in<kRows>(matmul.partials, blockIdx.x));
    }
    if (split + 1 == item.end_split) break;
    if (!adds) {
      send_sums<kRows>(sums, own_rows, split_mail<kRows>(matmul, split));
    } else if constexpr (!holds_totals(kRows)) {
      save_sums<kRows>(sums, item.rows, tile_in<kRows>(matmul.partials, blockIdx.x));
    }
    for_each_sum<kRows>([&](int j, int i) {
      if (holds_totals(kRows)) totals[j][i] = adds ? sums[j][i] : 0;
      sums[j][i] = 0;
    });
  }
  if (split_k) {
    finish_split_k<kRows>(matmul, item, row_scales, sums, finish);
  } else if (kStreamK && item.end_block < weights.blocks) {
    send_sums<kRows>(sums, own_rows, tile_in<kRows>(matmul.mail, blockIdx.x));
  } else {
    finish(item, sums);
    store_outputs<kRows>(matmul, item, row_scales, sums);
  }
  __syncwarp();
}

}  // namespace stretto::cuda
