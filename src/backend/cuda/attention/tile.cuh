// What the attention kernels share: all but the copies and the two matmuls. plan.h explains the terms.
//
// A key that a query does not see has a weight of exactly 0 and finite values, and a step or chunk of such keys
// multiplies the sums by exactly 1. So it does not matter which other queries share the tile.
#pragma once

#include <cstdint>
#include <iterator>
#include <type_traits>

#include "backend/cuda/attention/plan.h"
#include "backend/cuda/runtime/mail.cuh"
#include "backend/cuda/runtime/ptx.cuh"

namespace stretto::cuda {

// The largest logit of no keys. It is finite, so that the difference of two is 0.
inline constexpr float kNoLogit = -1e30F;

struct AttentionWork {
  int heads;
  int kv_heads;
  int head_size;
  int padded_size;
  int query_count;
  int cluster_blocks;
  size_t layer_offset;
  const KvRow* rows;
  const std::byte* const* pages;
  const AttentionItem* items;
  const SplitQuery* splits;
  const uint16_t* queries;
  float* partials;
  float* folded;  // A padded head for each query, if the tiling folds in memory.
  Rows out;
  const KvSlot* slots;  // In a fused plan, this and `op` take the place of `queries`.
  Attention op;

  __device__ int row_of_query(int query) const { return query / (heads / kv_heads); }
  __device__ const uint16_t* query(int index, int kv_head) const {
    return queries + (static_cast<int64_t>(kv_head) * query_count + index) * padded_size;
  }
  __device__ float* folded_sums(int query, int kv_head) const {
    return folded + (static_cast<int64_t>(kv_head) * query_count + query) * padded_size;
  }
  __device__ uint16_t* result(int query, int kv_head) const {
    const int group = heads / kv_heads;
    return row_of<uint16_t>(out, query / group) + (kv_head * group + query % group) * head_size;
  }
  __device__ float* partial(int index, int kv_head) const {
    return partials + (static_cast<int64_t>(index) * kv_heads + kv_head) * partial_floats(padded_size);
  }
};

void attend_sm80(Queue& queue, const AttentionPlan& plan, const AttentionWork& work);
void attend_sm90(Queue& queue, const AttentionPlan& plan, const AttentionWork& work);

// Launches L<plan.tiling, whether the cache is FP8>::kernel(), among the tilings for kKernel.
template <template <int, bool> class L, AttentionKernel kKernel, int kTiling = 0>
void launch_tiling(Queue& queue, const AttentionPlan& plan, const AttentionWork& work) {
  if constexpr (kTiling < std::size(kAttentionTilings)) {
    if (plan.tiling != kTiling) return launch_tiling<L, kKernel, kTiling + 1>(queue, plan, work);
    if constexpr (kAttentionTilings[kTiling].kernel == kKernel) {
      constexpr AttentionTiling kShape = kAttentionTilings[kTiling];
      const char* name = kShape.size == 512 ? "attend, 512" : kShape.size == 256 ? "attend, 256" : "attend";
      const int blocks = plan.item_count * work.kv_heads * kShape.blocks_per_head() * plan.cluster_blocks;
      const auto launch = [&](auto layout) {
        queue.launch_clusters(kKernel == AttentionKernel::kSm90Halves ? 2 : plan.cluster_blocks, name, layout.kernel(),
                              blocks, layout.kThreads, std::max(layout.kSharedBytes, plan.least_shared_bytes), work);
      };
      queue.device().fp8_kv ? launch(L<kTiling, true>()) : launch(L<kTiling, false>());
    }
  }
}

// A kernel's layout adds kThreads and kSharedBytes.
template <int kTiling, bool kFp8Cache>
struct TileShape {
  static constexpr bool kFp8 = kFp8Cache;
  static constexpr int kSize = kAttentionTilings[kTiling].size;
  static constexpr int kSliceSize = kAttentionTilings[kTiling].slice_size();
  static constexpr int kSlices = kAttentionTilings[kTiling].slices();
  static constexpr int kTileQueries = kAttentionTilings[kTiling].tile_queries;
  static constexpr int kStepKeys = kAttentionTilings[kTiling].step_keys;
  static constexpr int kStages = kAttentionTilings[kTiling].stages;
  static constexpr bool kFused = false;
  static constexpr bool kFoldsInMemory = kAttentionTilings[kTiling].folds_in_memory();
};

// The softmax's state over some keys: weights are 2^(logit - largest).
struct alignas(8) SoftmaxState {
  float largest = kNoLogit;
  float total = 0;
};

// Takes one more chunk into `folded`. Both kernels fold with this, which is what makes them agree to the bit.
class Fold {
 public:
  __device__ Fold(SoftmaxState& folded, SoftmaxState chunk) {
    const float largest = fmaxf(folded.largest, chunk.largest);
    old_share_ = exp2_fast(folded.largest - largest);
    new_share_ = exp2_fast(chunk.largest - largest);
    folded = {largest, (*this)(folded.total, chunk.total)};
  }

  __device__ float operator()(float folded, float chunk) const { return fmaf(chunk, new_share_, folded * old_share_); }
  __device__ float4 operator()(float4 a, float4 b) const {
    return {(*this)(a.x, b.x), (*this)(a.y, b.y), (*this)(a.z, b.z), (*this)(a.w, b.w)};
  }

 private:
  float old_share_;
  float new_share_;
};

// Adding 0 turns -0 into +0, as folding a chunk of unseen keys does.
__device__ __forceinline__ uint2 normalize(float4 sums, SoftmaxState state) {
  const float inverse = __frcp_rn(state.total);
  return {pack_bf16(fmaf(sums.x, inverse, 0), fmaf(sums.y, inverse, 0)),
          pack_bf16(fmaf(sums.z, inverse, 0), fmaf(sums.w, inverse, 0))};
}

// The dimension of a head that a partial has at this position, a multiple of 4. In each run of 32 dimensions it has the
// first four of every eight, and then the others.
__device__ __forceinline__ int dimension_at(int position) {
  return position / 32 * 32 + position % 16 * 2 + position / 16 % 2 * 4;
}

// One warp's 16 queries and its slice of the head. As the tensor cores lay them out, lane l holds queries l / 4 and
// l / 4 + 8 (`half` 0 and 1); entries 2 * half and the next of each group of four belong to that query.
template <class L>
class QueryWarp {
 public:
  static constexpr int kKeyGroups = L::kStepKeys / 8;
  static constexpr int kValueGroups = L::kSliceSize / 8;

  __device__ QueryWarp(const AttentionWork& work, const AttentionItem& item, int kv_head, int first_in_tile, int slice)
      : work_(work),
        item_(item),
        kv_head_(kv_head),
        first_in_tile_(first_in_tile),
        first_dimension_(slice * L::kSliceSize),
        partial_(item.first_partial) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const KvRow& row = work.rows[work.row_of_query(query(half))];
      lo_[half] = row.lo;
      hi_[half] = row.hi;
      own_turn_[half] = 0;
#pragma unroll
      for (int turn = 1; turn < kMaxTailPaths; ++turn) {
        if (turn < item.path_count && index_in_tile(half) >= item.path_ends[turn - 1]) own_turn_[half] = turn;
      }
    }
  }

  // The last query stands in for those that the tile lacks.
  __device__ int query(int half) const { return item_.first_query + min(index_in_tile(half), item_.queries - 1); }

  // Takes the item to its results. `step(first_key)` sets `logits` and weighs them. By the time that `settle()`
  // returns, the `weights` of all steps times their values must be in `chunk_sums`. `begin` takes a chunk's first step
  // instead, unless it is null.
  template <class Begin, class Step, class Settle>
  __device__ __forceinline__ void run(Begin begin, Step step, Settle settle) {
    clear(folded_sums_);
    bool first_chunk = true;
    for (int key = item_.lo / L::kStepKeys * L::kStepKeys;; first_chunk = false) {
      const int end = min(item_.chunk_end(key), item_.hi);
      chunk_[0] = chunk_[1] = {};
      clear(chunk_sums);
      clear(logits);  // Their old values would otherwise hold registers during the fold.
      const auto advance = [&] {
        if (++turn_ < item_.turns(key + L::kStepKeys)) return true;
        turn_ = 0;
        return (key += L::kStepKeys) < end;
      };
      if constexpr (std::is_null_pointer_v<Begin>) {
        do {
          step(key);
        } while (advance());
      } else {
        begin(key);
        while (advance()) step(key);
      }
      settle();
      finish_chunk(first_chunk, key >= item_.hi);
      if (key >= item_.hi) break;
    }
    const Sums& sums = L::kFoldsInMemory ? chunk_sums : folded_sums_;
    if (item_.outcome == Outcome::kResults) store_results(sums);
    if (item_.outcome == Outcome::kOnePartial) store_partials(sums, folded_);
  }

  template <int kGroups>
  __device__ __forceinline__ static void clear(float (&sums)[kGroups][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) sums[i / 4][i % 4] = 0;
  }

  // Turns the logits of the step at `first_key` into weights, where they lie. Returns the factors that bring each
  // half's earlier sums to the same scale.
  __device__ __forceinline__ float2 exponentiate(int first_key) {
    const int end = first_key + L::kStepKeys;
    const bool in_turns = item_.turns(end) > 1;
    if (in_turns || first_key < max(lo_[0], lo_[1]) || end > min(hi_[0], hi_[1])) hide_unseen(first_key, in_turns);
    float shares[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = chunk_[half].largest;
#pragma unroll
      for (const auto& group : logits) largest = fmaxf(largest, fmaxf(group[2 * half], group[2 * half + 1]));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      shares[half] = exp2_fast(chunk_[half].largest - largest);
      float total = chunk_[half].total * shares[half];
#pragma unroll
      for (int group = 0; group < kKeyGroups; ++group) {
        float* const pair = logits[group] + 2 * half;
        pair[0] = exp2_fast(pair[0] - largest);
        pair[1] = exp2_fast(pair[1] - largest);
        total += pair[0] + pair[1];
      }
      chunk_[half] = {largest, total};
    }
    return {shares[0], shares[1]};
  }

  __device__ __forceinline__ void pack_weights() {
#pragma unroll
    for (int i = 0; i < 2 * kKeyGroups; ++i) {
      weights[i / 4][i % 4] = pack_bf16(logits[i / 2][i % 2 * 2], logits[i / 2][i % 2 * 2 + 1]);
    }
  }

  __device__ __forceinline__ void rescale(float2 shares) {
#pragma unroll
    for (auto& group : chunk_sums) {
#pragma unroll
      for (int i = 0; i < 4; ++i) group[i] *= i < 2 ? shares.x : shares.y;
    }
  }

  float logits[kKeyGroups][4];
  uint32_t weights[L::kStepKeys / 16][4];
  float chunk_sums[kValueGroups][4];

 private:
  using Sums = float[kValueGroups][4];

  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  __device__ int index_in_tile(int half) const { return first_in_tile_ + half * 8 + lane() / 4; }

  __device__ static float4 four_of(const Sums& sums, int group, int half) {
    return {sums[group][2 * half], sums[group][2 * half + 1], sums[group + 1][2 * half], sums[group + 1][2 * half + 1]};
  }

  __device__ void hide_unseen(int first_key, bool in_turns) {
    int hi[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) hi[half] = in_turns && own_turn_[half] != turn_ ? 0 : hi_[half];
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = first_key + lane() % 4 * 2 + group * 8 + i % 2;
        if (key < lo_[i / 2] || key >= hi[i / 2]) logits[group][i] = -INFINITY;
      }
    }
  }

  __device__ __forceinline__ void finish_chunk(bool first, bool last) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      chunk_[half].total += __shfl_xor_sync(kAllLanes, chunk_[half].total, 1);
      chunk_[half].total += __shfl_xor_sync(kAllLanes, chunk_[half].total, 2);
      if (item_.outcome == Outcome::kPartialPerChunk) continue;
      if constexpr (L::kFoldsInMemory) {
        fold_in_memory(half, first, last);
      } else {
        fold_chunk(half);
      }
    }
    if (item_.outcome == Outcome::kPartialPerChunk) store_partials(chunk_sums, chunk_);
  }

  __device__ void fold_chunk(int half) {
    const Fold fold(folded_[half], chunk_[half]);
#pragma unroll
    for (int group = 0; group < kValueGroups; ++group) {
#pragma unroll
      for (int i = 2 * half; i < 2 * half + 2; ++i)
        folded_sums_[group][i] = fold(folded_sums_[group][i], chunk_sums[group][i]);
    }
  }

  // Leaves the folded sums in `chunk_sums`, and in memory if another chunk follows. Only this thread reads them again.
  __device__ void fold_in_memory(int half, bool first, bool last) {
    constexpr int kBatch = 8;
    const Fold fold(folded_[half], chunk_[half]);
    const bool exists = index_in_tile(half) < item_.queries;
    float4* saved = reinterpret_cast<float4*>(work_.folded_sums(query(half), kv_head_) + first_dimension_) + lane() % 4;
#pragma unroll
    for (int done = 0; done < kValueGroups / 2; done += kBatch) {
      float4 before[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (exists && !first) before[i] = __ldcg(saved + 4 * (done + i));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int group = 2 * (done + i);
        const auto update = [&](float& sum, float folded) { sum = fold(folded, sum); };
        update(chunk_sums[group][2 * half], before[i].x);
        update(chunk_sums[group][2 * half + 1], before[i].y);
        update(chunk_sums[group + 1][2 * half], before[i].z);
        update(chunk_sums[group + 1][2 * half + 1], before[i].w);
        if (exists && !last) __stcg(saved + 4 * (done + i), four_of(chunk_sums, group, half));
      }
    }
  }

  __device__ void store_partials(const Sums& sums, const SoftmaxState (&states)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (index_in_tile(half) >= item_.queries) continue;
      float* to = work_.partial(partial_ + index_in_tile(half) * item_.partial_stride, kv_head_);
      if constexpr (L::kFused) {
        send_partial(to, sums, half, states[half]);
      } else {
#pragma unroll
        for (int group = 0; group < kValueGroups; group += 2) {
          reinterpret_cast<float4*>(to + first_dimension_ + group * 8)[lane() % 4] = four_of(sums, group, half);
        }
        if (first_dimension_ == 0) reinterpret_cast<SoftmaxState*>(to + L::kSize)[lane() % 4] = states[half];
      }
    }
    ++partial_;
  }

  // Each slice is folded by another block, so each has a copy of the state.
  __device__ void send_partial(float* to, const Sums& sums, int half, SoftmaxState state) const {
#pragma unroll
    for (int group = 0; group < kValueGroups; group += 2) {
      store_relaxed(reinterpret_cast<float4*>(to + first_dimension_ + group * 8) + lane() % 4,
                    to_mail(four_of(sums, group, half)));
    }
    float4* states = reinterpret_cast<float4*>(to + L::kSize);
    if (lane() % 4 == 0)
      store_relaxed(states + first_dimension_ / L::kSliceSize, to_mail({state.largest, state.total}));
  }

  __device__ void store_results(const Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (index_in_tile(half) >= item_.queries) continue;
      uint16_t* to = work_.result(query(half), kv_head_);
#pragma unroll
      for (int run = 0; run < L::kSliceSize / 32; ++run) {
        const int dimension = first_dimension_ + run * 32 + lane() % 4 * 8;
        const uint2 low = normalize(four_of(sums, 4 * run, half), folded_[half]);
        const uint2 high = normalize(four_of(sums, 4 * run + 2, half), folded_[half]);
        if (dimension < work_.head_size) *reinterpret_cast<uint4*>(to + dimension) = {low.x, low.y, high.x, high.y};
      }
    }
  }

  const AttentionWork& work_;
  const AttentionItem& item_;
  int kv_head_;
  int first_in_tile_;
  int first_dimension_;
  int partial_;  // The next one of the item's first query.
  int lo_[2];
  int hi_[2];
  int own_turn_[2];
  int turn_ = 0;
  SoftmaxState chunk_[2];  // Its totals are of this lane's keys only, until the chunk is finished.
  SoftmaxState folded_[2];
  Sums folded_sums_;  // Unused with kFoldsInMemory.
};

}  // namespace stretto::cuda
