// Adds up the splits of an item, within one block of threads or across several. kernel.h explains the terms.
#pragma once

#include "backend/cuda/matmul/tile.cuh"
#include "backend/cuda/runtime/mail.cuh"

#if __CUDA_ARCH__ == 900
#include "backend/cuda/runtime/ptx_sm90.cuh"
#endif

namespace stretto::cuda {

// This thread's first four sums in one of an array of tiles.
template <int kRows>
__device__ __forceinline__ float4* tile_in(float* tiles, int index) {
  return reinterpret_cast<float4*>(tiles) + index * (kRows / 8) * kTileThreads + threadIdx.x;
}

// The sum of a block's earlier splits, from row kFirstRow on. Only the thread that saved it reads it.
template <int kRows, int kFirstRow>
__device__ __forceinline__ void save_sums(const Sums<kRows>& sums, int rows, float4* to) {
#pragma unroll
  for (int j = kFirstRow / 8; j < kRows / 8; ++j) {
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

template <int kRows, int kFirstRow>
__device__ __forceinline__ void add_saved_sums(Sums<kRows>& sums, int rows, const float4* from) {
  constexpr int kBatch = batch_size((kRows - kFirstRow) / 8, is_wide(kRows) ? 16 : 4);
#pragma unroll
  for (int first = kFirstRow / 8; first < kRows / 8; first += kBatch) {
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
template <Kernels kKernels, int kRows, int kTileRuns>
__device__ __forceinline__ void add_sent_sums(Sums<kRows>& sums, int rows, float4* from, int count, OwnShare own) {
  constexpr int kRuns = kRows / 8;
  // As many tiles are on their way as there are registers for. Hopper's BF16 arithmetic has twice as many to spare.
  constexpr int kRowsInFlight = kKernels == Kernels::kSm90 ? 96 : 48;
  constexpr int kTiles = kRows >= kRowsInFlight ? 1 : 4 * kRows > kRowsInFlight ? 2 : 4;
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

#if __CUDA_ARCH__ == 900

// Where the blocks of a split-K cluster write to each other: a barrier, and then [splits][runs of a share][threads].
class Inbox {
 public:
  __device__ explicit Inbox(const MatmulParams& matmul) : splits_(matmul.k_parts) {
    extern __shared__ __align__(1024) std::byte shared[];
    barrier_ = shared_address(shared) + matmul.inbox_offset;
  }

  // One thread calls this, and the cluster must meet before any block sends.
  __device__ void initialize() const { init_barrier(barrier_, 1); }

  // Gives each block of the cluster in turn the next `share_runs` runs of this split's sums.
  template <int kRows>
  __device__ __forceinline__ void send(const Sums<kRows>& sums, int rows, int split, int share_runs) const {
    int block = 0;
    int run = 0;
#pragma unroll
    for (int j = 0; j < kRows / 8; ++j) {
      if (8 * j + first_row_of_thread() < rows) {
        store_in_cluster(address_in_block(place(split * share_runs + run), block), sums[j],
                         address_in_block(barrier_, block));
      }
      if (++run == share_runs) run = 0, ++block;
    }
  }

  // Waits for every split's sums for this block's `rows`, and adds them in order. A thread sends two rows at a time.
  template <int kRows>
  __device__ __forceinline__ void add_to(Sums<kRows>& sums, int rows, int share_runs) const {
    if (threadIdx.x == 0) arrive_expecting(barrier_, splits_ * round_up(rows, 2) * kTileRows * sizeof(float));
    await_phase(barrier_, 0);
#pragma unroll
    for (int split = 0; split < kMaxSplits; ++split) {
#pragma unroll
      for (int j = 0; j < kRows / 8; ++j) {
        float sent[4] = {};
        if (split < splits_ && 8 * j + first_row_of_thread() < rows) load_shared(place(split * share_runs + j), sent);
        add(sums[j], {sent[0], sent[1], sent[2], sent[3]});
      }
    }
  }

 private:
  __device__ uint32_t place(int run) const {
    return barrier_ + kInboxBarrierBytes + (run * kTileThreads + threadIdx.x) * sizeof(float4);
  }

  int splits_;
  uint32_t barrier_;
};

#endif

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
template <Kernels kKernels, int kRows, class Finish = KeepSums>
__device__ __forceinline__ void finish_split_k(const MatmulParams& matmul, const Item& item, float2 row_scales,
                                               const Sums<kRows>& sums, Finish finish = {}) {
  constexpr int kShareRows = max_share_rows(kRows);
  const int first_of_thread = first_row_of_thread();
  const int added_splits = is_wide(kRows) ? item.end_split - item.first_split - 1 : 0;
  const int share_runs = ceil_div(ceil_div(item.rows, 8), matmul.k_parts);
  const int first_run = (item.first_split >> added_splits) * share_runs;
  Item part = item;
  part.first_row += 8 * first_run;
  part.rows = min(item.rows - 8 * first_run, 8 * share_runs);
  Sums<kShareRows> share = {};
  if (may_use_inbox(kKernels, kRows) && matmul.inbox_offset > 0) {
#if __CUDA_ARCH__ == 900
    const Inbox inbox(matmul);
    inbox.send<kRows>(sums, item.rows, item.first_split, share_runs);
    if (part.rows <= 0) return;
    inbox.add_to<kShareRows>(share, part.rows, share_runs);
#endif
  } else {
    OwnShare own;
    if (keeps_own_share(kRows) && matmul.share_offset > 0) {
      extern __shared__ __align__(1024) std::byte shared[];
      own = {reinterpret_cast<uint4*>(shared + matmul.share_offset) + threadIdx.x, first_run,
             static_cast<unsigned>(share_runs), item.first_split};
    }
    send_sums<kRows>(sums, item.rows - first_of_thread, split_mail<kRows>(matmul, item.end_split - 1), own);
    if (part.rows <= 0) return;
    float4* const sent = split_mail<kRows>(matmul, added_splits) + first_run * kTileThreads;
    add_sent_sums<kKernels, kShareRows, kRows / 8>(share, part.rows - first_of_thread, sent,
                                                   matmul.weights.splits - added_splits, own);
  }
  finish(part, share);
  store_outputs<kShareRows>(matmul, part, row_scales, share);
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
template <Kernels kKernels, Packing kPacking, int kRows, class Multiply, class Finish = KeepSums>
__device__ __forceinline__ void run_item(const MatmulParams& matmul, const Item& item, Multiply multiply,
                                         Finish finish = {}) {
  constexpr bool kStreamK = kKernels != Kernels::kSm80 && is_wide(kRows);
  constexpr int kHeldRows = held_rows(kKernels, kPacking, kRows);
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
    for_each_sum<kHeldRows>([&](int j, int i) { sums[j][i] += totals[j][i]; });
    if (kHeldRows < kRows && adds && split > item.first_split) {
      add_saved_sums<kRows, kHeldRows>(sums, item.rows, tile_in<kRows>(matmul.partials, blockIdx.x));
    }
    if (split + 1 == item.end_split) break;
    if (!adds) {
      send_sums<kRows>(sums, own_rows, split_mail<kRows>(matmul, split));
      __syncwarp();  // Or the compiler takes the warp to have diverged, and keeps the ring out of uniform registers.
    } else {
      save_sums<kRows, kHeldRows>(sums, item.rows, tile_in<kRows>(matmul.partials, blockIdx.x));
    }
    for_each_sum<kHeldRows>([&](int j, int i) { totals[j][i] = adds ? sums[j][i] : 0; });
    for_each_sum<kRows>([&](int j, int i) { sums[j][i] = 0; });
  }
  if (split_k) {
    finish_split_k<kKernels, kRows>(matmul, item, row_scales, sums, finish);
  } else if (kStreamK && item.end_block < weights.blocks) {
    send_sums<kRows>(sums, own_rows, tile_in<kRows>(matmul.mail, blockIdx.x));
  } else {
    finish(item, sums);
    store_outputs<kRows>(matmul, item, row_scales, sums);
  }
  __syncwarp();
}

}  // namespace stretto::cuda
