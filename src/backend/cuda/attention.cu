// The kernels that attend and fold. attention_plan.h explains the terms.
//
// A key that a query does not see has a weight of exactly 0 and finite values, and a step or chunk of such keys
// multiplies the sums by exactly 1. So it does not matter which other queries share the tile.
#include <iterator>

#include "backend/cuda/attention.h"
#include "backend/cuda/attention_plan.h"
#include "backend/cuda/ptx.cuh"
#include "base/error.h"

namespace stretto::cuda {
namespace {

// The largest logit of no keys. It is finite, so that the difference of two is 0.
constexpr float kNoLogit = -1e30F;

// Bytes of K and V that a block asks into L2 while it waits for its queries.
constexpr int kPrefetchBytes = 64 << 10;

struct Work {
  int heads;
  int kv_heads;
  int head_size;
  int padded_size;
  size_t layer_offset;
  const KeyRow* rows;
  const std::byte* const* pages;
  const AttentionItem* items;
  const SplitQuery* splits;
  const uint16_t* queries;
  float* partials;
  Rows out;

  __device__ int row_of_query(int query) const { return query / (heads / kv_heads); }
  __device__ int head_of_query(int query, int kv_head) const {
    return kv_head * (heads / kv_heads) + query % (heads / kv_heads);
  }
  __device__ uint16_t* result(int query, int kv_head) const {
    return row_of<uint16_t>(out, row_of_query(query)) + head_of_query(query, kv_head) * head_size;
  }
  __device__ float* partial(int index, int kv_head) const {
    return partials + (static_cast<int64_t>(index) * kv_heads + kv_head) * partial_floats(padded_size);
  }
};

// The softmax's state over some keys: weights are 2^(logit - largest).
struct alignas(8) Weights {
  float largest = kNoLogit;
  float total = 0;
};

// Takes one more chunk into `folded`. Both kernels fold with this, which is what makes them agree to the bit.
class Fold {
 public:
  __device__ Fold(Weights& folded, Weights chunk) {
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
__device__ uint2 finish(float4 sums, Weights weights) {
  const float inverse = __frcp_rn(weights.total);
  return {pack_bf16(fmaf(sums.x, inverse, 0), fmaf(sums.y, inverse, 0)),
          pack_bf16(fmaf(sums.z, inverse, 0), fmaf(sums.w, inverse, 0))};
}

template <int kTiling>
struct Layout {
  static constexpr int kSize = kAttentionTilings[kTiling].size;
  static constexpr int kSlices = kAttentionTilings[kTiling].slices;
  static constexpr int kStepKeys = kAttentionTilings[kTiling].step_keys;
  static constexpr int kStages = kAttentionTilings[kTiling].stages;
  static constexpr int kThreads = kAttentionTilings[kTiling].query_warps * kSlices * kWarpSize;
  static constexpr int kSliceSize = kSize / kSlices;
  static constexpr int kPageBytes = kPageSlots * kSize * 2;  // Of one head's K or V.
  static constexpr int kPitch = kSize * 2 + 16;              // Spreads the keys over the banks of shared memory.
  static constexpr int kStageBytes = kStepKeys * kPitch;
  static constexpr int kExchangeBytes = kSlices == 1 ? 0 : kThreads * kStepKeys / 2 * sizeof(float);
  static constexpr int kSharedBytes = kStages * kStageBytes + kExchangeBytes;
  static_assert(kSharedBytes <= kPortableSharedBytes);
};

// Brings K and V of each step in turn into a ring in shared memory, with zeros for the keys outside the item.
template <class L>
class KeyStream {
 public:
  __device__ KeyStream(const Work& work, const AttentionItem& item, int kv_head, uint32_t ring)
      : table_(work.pages + item.page_base),
        offset_(work.layer_offset + 2 * kv_head * L::kPageBytes),
        lo_(item.lo),
        hi_(item.hi),
        ring_(ring),
        key_(item.lo / L::kStepKeys * L::kStepKeys) {
    look_up_pages();
  }

  __device__ void prefetch() const {
    constexpr int kLineBytes = 128;
#pragma unroll
    for (int at = threadIdx.x * kLineBytes; at < kPrefetchBytes; at += L::kThreads * kLineBytes) {
      const int page = lo_ / kPageSlots + at / (2 * L::kPageBytes);
      if (page * kPageSlots >= hi_) break;
      prefetch_to_l2(table_[page] + offset_ + at % (2 * L::kPageBytes));
    }
  }

  __device__ void start() {
#pragma unroll
    for (int stage = 0; stage < L::kStages - 1; ++stage) request(stage, stage % 2);
  }

  // The address of the next K (plane 0) or V (plane 1). It is a barrier, and gives up the previous one.
  __device__ uint32_t next(int plane) {
    await_copies<L::kStages - 2>();
    __syncthreads();
    const int stage = stage_;
    request(stage == 0 ? L::kStages - 1 : stage - 1, (plane + L::kStages - 1) % 2);
    stage_ = stage == L::kStages - 1 ? 0 : stage + 1;
    return ring_ + stage * L::kStageBytes;
  }

 private:
  static constexpr int kStepPages = L::kStepKeys / kPageSlots;

  __device__ void look_up_pages() {
    if (key_ >= hi_) return;
#pragma unroll
    for (int i = 0; i < kStepPages; ++i) pages_[i] = table_[key_ / kPageSlots + i];
  }

  __device__ void request(int stage, int plane) {
    constexpr unsigned kSlotPieces = L::kSize / 8;
    if (key_ < hi_) {
#pragma unroll
      for (int page = 0; page < kStepPages; ++page) {
        const std::byte* from = pages_[page] + offset_ + plane * L::kPageBytes + threadIdx.x * 16;
#pragma unroll
        for (int first = 0; first < kPageSlots * kSlotPieces; first += L::kThreads) {
          const int piece = page * kPageSlots * kSlotPieces + first + threadIdx.x;
          const int slot = L::kThreads % kSlotPieces == 0
                               ? page * kPageSlots + first / kSlotPieces + threadIdx.x / kSlotPieces
                               : piece / kSlotPieces;
          const bool seen = static_cast<unsigned>(key_ + slot - lo_) < hi_ - lo_;
          copy_async(ring_ + stage * L::kStageBytes + (piece + slot) * 16, from + first * 16, seen ? 16 : 0);
        }
      }
    }
    commit_copies();
    if (plane == 1) {
      key_ += L::kStepKeys;
      look_up_pages();
    }
  }

  const std::byte* const* table_;
  size_t offset_;
  int lo_;
  int hi_;
  uint32_t ring_;
  int key_;  // Of the next request.
  int stage_ = 0;
  const std::byte* pages_[kStepPages];
};

// One warp's 16 queries and its slice of the head. As the tensor cores lay them out, lane l holds queries l / 4 and
// l / 4 + 8 (`half` 0 and 1); entries 2 * half and the next of each group of four belong to that query.
template <class L>
class QueryWarp {
 public:
  __device__ QueryWarp(const Work& work, const AttentionItem& item, int kv_head)
      : work_(work), item_(item), kv_head_(kv_head) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const KeyRow& row = work.rows[work.row_of_query(query(half))];
      lo_[half] = row.lo;
      hi_[half] = row.hi;
    }
  }

  __device__ bool idle() const { return warp() / L::kSlices * 16 >= item_.queries; }

  __device__ void load_queries() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t head = static_cast<int64_t>(work_.row_of_query(query(half))) * work_.heads +
                           work_.head_of_query(query(half), kv_head_);
      const auto* from =
          reinterpret_cast<const uint4*>(work_.queries + head * L::kSize + first_dimension()) + lane() % 4;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const uint4 pairs = from[run * 4];
        queries_[2 * run][half] = pairs.x;
        queries_[2 * run][half + 2] = pairs.y;
        queries_[2 * run + 1][half] = pairs.z;
        queries_[2 * run + 1][half + 2] = pairs.w;
      }
    }
  }

  __device__ void multiply_keys(uint32_t stage) {
    const uint32_t first =
        stage + (lane() / 16 * 8 + lane() % 8) * L::kPitch + first_dimension() * 2 + lane() / 8 % 2 * 16;
#pragma unroll
    for (auto& group : logits_) group[0] = group[1] = group[2] = group[3] = 0;
#pragma unroll
    for (int i = 0; i < L::kSliceSize / 16; ++i) {
#pragma unroll
      for (int group = 0; group < kKeyGroups; group += 2) {
        uint32_t keys[4];
        load_matrices(keys, first + group * 8 * L::kPitch + i * 32);
        mma(logits_[group], queries_[i], keys[0], keys[1]);
        mma(logits_[group + 1], queries_[i], keys[2], keys[3]);
      }
    }
  }

  // With a barrier between these two, every slice ends with the same sum of all slices' logits.
  __device__ void share_logits(float4* exchange) const {
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
      const float(&x)[4] = logits_[group];
      exchange[group * L::kThreads + threadIdx.x] = {x[0], x[1], x[2], x[3]};
    }
  }

  __device__ void gather_logits(const float4* exchange) {
    const float4* first = exchange + warp() / L::kSlices * L::kSlices * kWarpSize + lane();
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
      float4 sum = first[group * L::kThreads];
#pragma unroll
      for (int slice = 1; slice < L::kSlices; ++slice) {
        const float4 part = first[group * L::kThreads + slice * kWarpSize];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      float(&x)[4] = logits_[group];
      x[0] = sum.x, x[1] = sum.y, x[2] = sum.z, x[3] = sum.w;
    }
  }

  // Turns the logits of the step at `first_key` into weights, and rescales the chunk so far to match.
  __device__ void weigh(int first_key) {
    if (first_key < max(lo_[0], lo_[1]) || first_key + L::kStepKeys > min(hi_[0], hi_[1])) hide_unseen(first_key);
    float shares[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = chunk_[half].largest;
#pragma unroll
      for (const auto& group : logits_) largest = fmaxf(largest, fmaxf(group[2 * half], group[2 * half + 1]));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      shares[half] = exp2_fast(chunk_[half].largest - largest);
      float total = chunk_[half].total * shares[half];
#pragma unroll
      for (int group = 0; group < kKeyGroups; ++group) {
        const float even = exp2_fast(logits_[group][2 * half] - largest);
        const float odd = exp2_fast(logits_[group][2 * half + 1] - largest);
        total += even + odd;
        weights_[group / 2][group % 2 * 2 + half] = pack_bf16(even, odd);
      }
      chunk_[half] = {largest, total};
    }
#pragma unroll
    for (auto& group : chunk_sums_) {
#pragma unroll
      for (int i = 0; i < 4; ++i) group[i] *= shares[i / 2];
    }
  }

  __device__ void add_values(uint32_t stage) {
    const uint32_t first = stage + lane() % 16 * L::kPitch + first_dimension() * 2 + lane() / 16 * 16;
#pragma unroll
    for (int i = 0; i < L::kStepKeys / 16; ++i) {
#pragma unroll
      for (int group = 0; group < kValueGroups; group += 2) {
        uint32_t values[4];
        load_matrices_transposed(values, first + i * 16 * L::kPitch + group * 16);
        mma(chunk_sums_[group], weights_[i], values[0], values[1]);
        mma(chunk_sums_[group + 1], weights_[i], values[2], values[3]);
      }
    }
  }

  __device__ void fold_chunk() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      chunk_[half].total += __shfl_xor_sync(kAllLanes, chunk_[half].total, 1);
      chunk_[half].total += __shfl_xor_sync(kAllLanes, chunk_[half].total, 2);
      const Fold fold(folded_[half], chunk_[half]);
      chunk_[half] = {};
#pragma unroll
      for (int group = 0; group < kValueGroups; ++group) {
#pragma unroll
        for (int i = 2 * half; i < 2 * half + 2; ++i) {
          folded_sums_[group][i] = fold(folded_sums_[group][i], chunk_sums_[group][i]);
          chunk_sums_[group][i] = 0;
        }
      }
    }
  }

  __device__ void store_results() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (index_in_tile(half) >= item_.queries) continue;
      uint16_t* to = work_.result(query(half), kv_head_);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int dimension = first_dimension() + run * 32 + lane() % 4 * 8;
        const uint2 low = finish(four_sums(4 * run, half), folded_[half]);
        const uint2 high = finish(four_sums(4 * run + 2, half), folded_[half]);
        if (dimension < work_.head_size) *reinterpret_cast<uint4*>(to + dimension) = {low.x, low.y, high.x, high.y};
      }
    }
  }

  // In each run of 32 dimensions, a partial has the first four of every eight, and then the others.
  __device__ void store_partials() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (index_in_tile(half) >= item_.queries) continue;
      float* to = work_.partial(item_.first_partial + index_in_tile(half), kv_head_);
#pragma unroll
      for (int group = 0; group < kValueGroups; group += 2) {
        reinterpret_cast<float4*>(to + first_dimension() + group * 8)[lane() % 4] = four_sums(group, half);
      }
      if (first_dimension() == 0) reinterpret_cast<Weights*>(to + L::kSize)[lane() % 4] = folded_[half];
    }
  }

 private:
  static constexpr int kKeyGroups = L::kStepKeys / 8;
  static constexpr int kValueGroups = L::kSliceSize / 8;
  static constexpr int kRuns = L::kSliceSize / 32;

  __device__ static unsigned warp() { return threadIdx.x / kWarpSize; }
  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  __device__ static int first_dimension() { return warp() % L::kSlices * L::kSliceSize; }
  __device__ static int index_in_tile(int half) { return warp() / L::kSlices * 16 + half * 8 + lane() / 4; }

  // The last query stands in for those that the tile lacks.
  __device__ int query(int half) const { return item_.first_query + min(index_in_tile(half), item_.queries - 1); }

  __device__ float4 four_sums(int group, int half) const {
    return {folded_sums_[group][2 * half], folded_sums_[group][2 * half + 1], folded_sums_[group + 1][2 * half],
            folded_sums_[group + 1][2 * half + 1]};
  }

  __device__ void hide_unseen(int first_key) {
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = first_key + lane() % 4 * 2 + group * 8 + i % 2;
        if (key < lo_[i / 2] || key >= hi_[i / 2]) logits_[group][i] = -INFINITY;
      }
    }
  }

  const Work& work_;
  const AttentionItem& item_;
  int kv_head_;
  int lo_[2];
  int hi_[2];
  uint32_t queries_[L::kSliceSize / 16][4];
  float logits_[kKeyGroups][4];
  uint32_t weights_[L::kStepKeys / 16][4];
  Weights chunk_[2];  // Its totals are this lane's keys only, until the chunk is folded.
  Weights folded_[2];
  float chunk_sums_[kValueGroups][4] = {};
  float folded_sums_[kValueGroups][4] = {};
};

template <class L>
__global__ void __launch_bounds__(L::kThreads) attend_kernel(const __grid_constant__ Work work) {
  extern __shared__ float4 shared[];
  release_next_kernel();
  const int kv_head = blockIdx.x % work.kv_heads;
  const AttentionItem item = work.items[blockIdx.x / work.kv_heads];
  if (item.queries == 0) return;
  float4* exchange = shared + L::kStages * L::kStageBytes / sizeof(float4);
  KeyStream<L> stream(work, item, kv_head, shared_address(shared));
  QueryWarp<L> queries(work, item, kv_head);
  stream.prefetch();

  await_inputs();
  queries.load_queries();
  stream.start();
  int key = item.lo / L::kStepKeys * L::kStepKeys;
  if (queries.idle()) {
    for (; key < item.hi; key += L::kStepKeys) stream.next(0), stream.next(1);
    return;
  }
  while (key < item.hi) {
    for (const int end = min(chunk_end(key), item.hi); key < end; key += L::kStepKeys) {
      queries.multiply_keys(stream.next(0));
      L::kSlices == 1 ? queries.weigh(key) : queries.share_logits(exchange);
      const uint32_t values = stream.next(1);
      if constexpr (L::kSlices > 1) {
        queries.gather_logits(exchange);
        queries.weigh(key);
      }
      queries.add_values(values);
    }
    queries.fold_chunk();
  }
  item.first_partial < 0 ? queries.store_results() : queries.store_partials();
}

constexpr int kFoldThreads = 128;

// A thread for every four dimensions of a split query, with the KV heads side by side.
__global__ void __launch_bounds__(kFoldThreads) fold_kernel(Work work) {
  constexpr int kChunksInFlight = 12;
  release_next_kernel();
  const SplitQuery split = work.splits[blockIdx.x];
  const int column = 4 * (blockIdx.y * kFoldThreads + threadIdx.x);
  const int kv_head = column / work.padded_size;
  const int position = column % work.padded_size;
  const int dimension = position / 32 * 32 + position % 16 * 2 + position / 16 % 2 * 4;
  if (split.chunks == 0 || kv_head >= work.kv_heads || dimension >= work.head_size) return;
  const float* partial = work.partial(split.first_partial, kv_head);
  const int64_t stride = work.partial(split.first_partial + split.stride, kv_head) - partial;
  auto* result = reinterpret_cast<uint2*>(work.result(split.query, kv_head) + dimension);

  await_inputs();
  Weights folded;
  float4 sums = {};
  for (int first = 0; first < split.chunks; first += kChunksInFlight) {
    Weights chunks[kChunksInFlight];
    float4 chunk_sums[kChunksInFlight] = {};
#pragma unroll
    for (int i = 0; i < kChunksInFlight; ++i, partial += stride) {
      if (first + i >= split.chunks) continue;
      chunks[i] = *reinterpret_cast<const Weights*>(partial + work.padded_size);
      chunk_sums[i] = *reinterpret_cast<const float4*>(partial + position);
    }
#pragma unroll
    for (int i = 0; i < kChunksInFlight; ++i) {
      const Fold fold(folded, chunks[i]);
      const float4 part = chunk_sums[i];
      sums = {fold(sums.x, part.x), fold(sums.y, part.y), fold(sums.z, part.z), fold(sums.w, part.w)};
    }
  }
  *result = finish(sums, folded);
}

template <int kTiling = 0>
void attend(Queue& queue, const AttentionPlan& plan, const Work& work) {
  if constexpr (kTiling < std::size(kAttentionTilings)) {
    if (plan.tiling != kTiling) return attend<kTiling + 1>(queue, plan, work);
    using L = Layout<kTiling>;
    queue.launch("attend", attend_kernel<L>, plan.item_count * work.kv_heads, L::kThreads, L::kSharedBytes, work);
  }
}

}  // namespace

void attention(Queue& queue, const Attention& op) {
  const AttentionPlan& plan = *op.plan;
  if (plan.row_count == 0 || !(op.q || op.k)) return;
  if (!op.q) return prepare_heads(queue, op, nullptr);
  STRETTO_CHECK(plan.item_count > 0 && op.out.element == Element::kBf16);
  STRETTO_CHECK(reinterpret_cast<uintptr_t>(op.out.data) % 16 == 0 && op.out.stride % 8 == 0);

  const auto [heads, kv_heads, head_size] = plan.shape;
  const int size = kAttentionTilings[plan.tiling].size;
  Workspace workspace(queue);
  auto* queries = workspace.take<uint16_t>(static_cast<size_t>(plan.row_count) * heads * size);
  auto* partials = workspace.take<float>(static_cast<size_t>(plan.partial_count) * kv_heads * partial_floats(size));
  const Work work{.heads = heads,
                  .kv_heads = kv_heads,
                  .head_size = head_size,
                  .padded_size = size,
                  .layer_offset = op.layer_offset,
                  .rows = plan.rows,
                  .pages = plan.pages,
                  .items = plan.items,
                  .splits = plan.splits,
                  .queries = queries,
                  .partials = partials,
                  .out = op.out};
  prepare_heads(queue, op, queries);
  attend(queue, plan, work);
  if (plan.split_count > 0) {
    const dim3 grid(plan.split_count, ceil_div(kv_heads * size / 4, kFoldThreads));
    queue.launch("fold_chunks", fold_kernel, grid, kFoldThreads, 0, work);
  }
}

}  // namespace stretto::cuda
