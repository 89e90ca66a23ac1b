// What the attention kernels share: all but the two matmuls. plan.h explains the terms.
//
// A key that a query does not see has a weight of exactly 0 and finite values, and a step or chunk of such keys
// multiplies the sums by exactly 1. So it does not matter which other queries share the tile.
#pragma once

#include <cstdint>
#include <iterator>

#include "backend/cuda/attention/plan.h"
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
  size_t layer_offset;
  const KvRow* rows;
  const std::byte* const* pages;
  const AttentionItem* items;
  const SplitQuery* splits;
  const uint16_t* queries;
  float* partials;
  Rows out;

  __device__ int row_of_query(int query) const { return query / (heads / kv_heads); }
  __device__ const uint16_t* query(int index, int kv_head) const {
    return queries + (static_cast<int64_t>(kv_head) * query_count + index) * padded_size;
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

// Launches L<plan.tiling>::kernel(), among the tilings for one instruction.
template <template <int> class L, bool kWgmma, int kTiling = 0>
void launch_tiling(Queue& queue, const AttentionPlan& plan, const AttentionWork& work) {
  if constexpr (kTiling < std::size(kAttentionTilings)) {
    if (plan.tiling != kTiling) return launch_tiling<L, kWgmma, kTiling + 1>(queue, plan, work);
    if constexpr (kAttentionTilings[kTiling].wgmma == kWgmma) {
      const int blocks = plan.item_count * work.kv_heads * kAttentionTilings[kTiling].blocks_per_head();
      queue.launch("attend", L<kTiling>::kernel(), blocks, L<kTiling>::kThreads, L<kTiling>::kSharedBytes, work);
    }
  }
}

// A kernel's layout adds kThreads, kSharedBytes, kValueSize (how much of V a block reads), and for rows of BF16 in
// shared memory: bytes(size) of a step's, and offset(size, row, piece) of 16 bytes among them.
template <int kTiling>
struct TileShape {
  static constexpr int kSize = kAttentionTilings[kTiling].size;
  static constexpr int kSliceSize = kAttentionTilings[kTiling].slice_size();
  static constexpr int kSlices = kAttentionTilings[kTiling].slices();
  static constexpr int kTileQueries = kAttentionTilings[kTiling].tile_queries;
  static constexpr int kStepKeys = kAttentionTilings[kTiling].step_keys;
  static constexpr int kStages = kAttentionTilings[kTiling].stages;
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

// Has the block start to copy kSize dimensions of kRows rows of padded heads. Rows outside [lo, hi) arrive as zeros.
template <class L, int kRows, int kSize>
__device__ __forceinline__ void copy_heads(uint32_t to, const void* from, int lo, int hi, uint64_t policy) {
  constexpr int kRowPieces = kSize / 8;
  const unsigned first_row = threadIdx.x / kRowPieces;
  const unsigned piece = threadIdx.x % kRowPieces;
  const uint4* first = static_cast<const uint4*>(from) + first_row * (L::kSize / 8) + piece;
#pragma unroll
  for (int row = 0; row < kRows; row += L::kThreads / kRowPieces) {
    const bool wanted = first_row + row - lo < static_cast<unsigned>(hi - lo);
    // Layouts repeat every 8 rows, which leaves few addresses to keep in registers.
    const uint32_t place = L::offset(kSize, first_row + row % 8, piece) + L::offset(kSize, row / 8 * 8, 0);
    copy_async(to + place, first + row * (L::kSize / 8), wanted ? 16 : 0, policy);
  }
}

enum Plane : uint8_t { kKeys, kValues };

// Brings K and V of each step in turn into a ring in shared memory, with zeros for the keys outside the item.
template <class L>
class KeyStream {
 public:
  static constexpr int kStepBytes = L::bytes(L::kSize) + L::bytes(L::kValueSize);
  static constexpr int kRingBytes = L::kStages / 2 * kStepBytes;

  // Keys that few tiles read leave L2 first, so that partials stay.
  __device__ KeyStream(const AttentionWork& work, const AttentionItem& item, int kv_head, int first_value,
                       uint32_t ring)
      : item_(item),
        table_(work.pages + item.page_base),
        offset_(work.layer_offset + 2 * kv_head * kPlaneBytes),
        value_offset_(kPlaneBytes + 2 * first_value),
        policy_(cache_policy(item.path_count == 0 &&
                             (item.outcome == Outcome::kPartialPerChunk || item.queries < L::kTileQueries))),
        lo_(item.lo),
        hi_(item.hi),
        ring_(ring),
        key_(item.lo / L::kStepKeys * L::kStepKeys) {
    look_up_pages();
  }

  // For the wait on earlier kernels, which may yet write these pages.
  __device__ void prefetch() const {
    constexpr int kBytes = 64 << 10;
    constexpr int kLineBytes = 128;
#pragma unroll
    for (int at = threadIdx.x * kLineBytes; at < kBytes; at += L::kThreads * kLineBytes) {
      const int page = lo_ / kPageSlots + at / (2 * kPlaneBytes);
      if (page * kPageSlots >= hi_) break;
      prefetch_to_l2(table_[page] + offset_ + at % (2 * kPlaneBytes));
    }
  }

  __device__ void start() {
#pragma unroll 1
    for (int stage = 0; stage < L::kStages - 2; stage += 2) request(kKeys), request(kValues);
    request(kKeys);
  }

  // Waits for this thread's part of the next plane, and returns its address. A barrier must follow, and then `refill`.
  __device__ uint32_t await(Plane plane) {
    await_copies<L::kStages - 2>();
    return advance(read_, plane);
  }

  // Reuses the stage before the one that now holds `plane`.
  __device__ void refill(Plane plane) { request(plane == kKeys ? kValues : kKeys); }

 private:
  static constexpr int kStepPages = L::kStepKeys / kPageSlots;
  static constexpr int kPlaneBytes = kPageSlots * L::kSize * 2;  // Of one head in a page.

  __device__ uint32_t advance(int& step, Plane plane) const {
    const uint32_t address = ring_ + step + (plane == kKeys ? 0 : L::bytes(L::kSize));
    if (plane == kValues) step = step + kStepBytes == kRingBytes ? 0 : step + kStepBytes;
    return address;
  }

  __device__ void look_up_pages() {
    if (key_ >= hi_) return;
#pragma unroll
    for (int i = 0; i < kStepPages; ++i) pages_[i] = table_[key_ / kPageSlots + i];
  }

  // The slot of `key` in this turn, or -1 if the path is too short.
  __device__ int slot_of(int key) const {
    if (key < item_.path_base) return key;
    uint64_t rest = 0;  // Masked together, since an index would move the item from registers to memory.
#pragma unroll
    for (int turn = 0; turn < kMaxTailPaths; ++turn) rest |= item_.paths[turn] & -static_cast<uint64_t>(turn == turn_);
#pragma unroll 1
    for (int before = item_.path_base; before < key; ++before) rest &= rest - 1;
    return rest == 0 ? -1 : item_.path_base + __ffsll(static_cast<long long>(rest)) - 1;
  }

  // Copies a page's worth of the path's keys, from `first` on. Each lane finds one key's slot for its whole warp.
  template <int kSize>
  __device__ void gather_page(uint32_t to, int first, int offset) const {
    static_assert(kPageSlots == kWarpSize);
    constexpr int kRowPieces = kSize / 8;
    const int key = first + threadIdx.x % kWarpSize;
    const int slot = key >= lo_ && key < hi_ ? slot_of(key) : -1;
    const std::byte* found =
        slot < 0 ? nullptr : table_[slot / kPageSlots] + offset_ + offset + slot % kPageSlots * L::kSize * 2;
    const int piece = threadIdx.x % kRowPieces;
#pragma unroll 4
    for (int rows_done = 0; rows_done < kPageSlots; rows_done += L::kThreads / kRowPieces) {
      const int row = rows_done + threadIdx.x / kRowPieces;
      const uintptr_t from = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(found), row);
      copy_async(to + L::offset(kSize, row, piece), reinterpret_cast<const uint4*>(from) + piece, from == 0 ? 0 : 16);
    }
  }

  template <int kSize>
  __device__ void copy_step(uint32_t to, int offset) const {
#pragma unroll
    for (int i = 0; i < kStepPages; ++i) {
      const int first = key_ + i * kPageSlots;
      const uint32_t page = to + L::offset(kSize, i * kPageSlots, 0);
      if (item_.path_count > 0 && first + kPageSlots > item_.path_base && first < hi_) {
        gather_page<kSize>(page, first, offset);
      } else {
        copy_heads<L, kPageSlots, kSize>(page, pages_[i] + offset_ + offset, lo_ - first, hi_ - first, policy_);
      }
    }
  }

  __device__ void request(Plane plane) {
    const uint32_t to = advance(written_, plane);
    if (key_ < hi_) plane == kKeys ? copy_step<L::kSize>(to, 0) : copy_step<L::kValueSize>(to, value_offset_);
    commit_copies();
    if (plane == kValues && ++turn_ == item_.turns(key_ + L::kStepKeys)) {
      turn_ = 0;
      key_ += L::kStepKeys;
      look_up_pages();
    }
  }

  const AttentionItem& item_;
  const std::byte* const* table_;
  size_t offset_;
  int value_offset_;
  uint64_t policy_;
  int lo_;
  int hi_;
  uint32_t ring_;
  int key_;  // Of the next request.
  int turn_ = 0;
  int read_ = 0;  // Offsets of steps in the ring.
  int written_ = 0;
  const std::byte* pages_[kStepPages];
};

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

  // Takes the item to its results. `step(first_key)` adds to `logits`, calls `weigh`, and adds `weights` times the
  // values to `chunk_sums`.
  template <class Step>
  __device__ void run(Step step) {
    for (int key = item_.lo / L::kStepKeys * L::kStepKeys; key < item_.hi;) {
      for (const int end = min(chunk_end(key), item_.hi); key < end;) {
#pragma unroll
        for (auto& group : logits) group[0] = group[1] = group[2] = group[3] = 0;
        step(key);
        if (++turn_ < item_.turns(key + L::kStepKeys)) continue;
        turn_ = 0;
        key += L::kStepKeys;
      }
      finish_chunk();
    }
    if (item_.outcome == Outcome::kResults) store_results();
    if (item_.outcome == Outcome::kOnePartial) store_partials(folded_sums_, folded_);
  }

  // Turns the logits of the step at `first_key` into weights, and rescales the chunk so far to match.
  __device__ void weigh(int first_key) {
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
        const float even = exp2_fast(logits[group][2 * half] - largest);
        const float odd = exp2_fast(logits[group][2 * half + 1] - largest);
        total += even + odd;
        weights[group / 2][group % 2 * 2 + half] = pack_bf16(even, odd);
      }
      chunk_[half] = {largest, total};
    }
#pragma unroll
    for (auto& group : chunk_sums) {
#pragma unroll
      for (int i = 0; i < 4; ++i) group[i] *= shares[i / 2];
    }
  }

  float logits[kKeyGroups][4];
  uint32_t weights[L::kStepKeys / 16][4];
  float chunk_sums[kValueGroups][4] = {};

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

  __device__ void finish_chunk() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      chunk_[half].total += __shfl_xor_sync(kAllLanes, chunk_[half].total, 1);
      chunk_[half].total += __shfl_xor_sync(kAllLanes, chunk_[half].total, 2);
      if (item_.outcome != Outcome::kPartialPerChunk) fold_chunk(half);
    }
    if (item_.outcome == Outcome::kPartialPerChunk) store_partials(chunk_sums, chunk_);
    chunk_[0] = chunk_[1] = {};
#pragma unroll
    for (auto& group : chunk_sums) group[0] = group[1] = group[2] = group[3] = 0;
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

  // In each run of 32 dimensions, a partial has the first four of every eight, and then the others.
  __device__ void store_partials(const Sums& sums, const SoftmaxState (&states)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (index_in_tile(half) >= item_.queries) continue;
      float* to = work_.partial(partial_ + index_in_tile(half) * item_.partial_stride, kv_head_);
#pragma unroll
      for (int group = 0; group < kValueGroups; group += 2) {
        reinterpret_cast<float4*>(to + first_dimension_ + group * 8)[lane() % 4] = four_of(sums, group, half);
      }
      if (first_dimension_ == 0) reinterpret_cast<SoftmaxState*>(to + L::kSize)[lane() % 4] = states[half];
    }
    ++partial_;
  }

  __device__ void store_results() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (index_in_tile(half) >= item_.queries) continue;
      uint16_t* to = work_.result(query(half), kv_head_);
#pragma unroll
      for (int run = 0; run < L::kSliceSize / 32; ++run) {
        const int dimension = first_dimension_ + run * 32 + lane() % 4 * 8;
        const uint2 low = normalize(four_of(folded_sums_, 4 * run, half), folded_[half]);
        const uint2 high = normalize(four_of(folded_sums_, 4 * run + 2, half), folded_[half]);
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
  Sums folded_sums_ = {};
};

}  // namespace stretto::cuda
