#include "backend/cuda/ops/route.h"
#include "backend/cuda/runtime/ptx.cuh"
#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kMaxTopK = kWarpSize;  // A lane holds a choice.

// For sigmoid routing, a warp holds a row in registers: lane l has experts l, l + 32, and so on.
constexpr int kExpertsPerLane = 16;
constexpr int kMaxSigmoidExperts = kExpertsPerLane * kWarpSize;
constexpr int kBlockRoutingThreads = kMaxSigmoidExperts;  // A thread for each expert.

// Larger for a larger logit, and among equal ones for the lower expert. No two are equal, even with NaN about.
__device__ uint64_t rank_key(float logit, int expert) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);  // The sum turns -0 into 0.
  return static_cast<uint64_t>(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~static_cast<uint32_t>(expert);
}

__device__ int expert_of(uint64_t key) { return static_cast<int>(~static_cast<uint32_t>(key)); }

__device__ float value_of(uint64_t key) {
  const auto bits = static_cast<uint32_t>(key >> 32);
  return __uint_as_float(bits >> 31 ? bits & 0x7FFFFFFF : ~bits);
}

__device__ uint64_t warp_max_key(uint64_t key) {
  const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(key >> 32));
  const uint32_t low = __reduce_max_sync(kAllLanes, key >> 32 == high ? static_cast<uint32_t>(key) : 0U);
  return static_cast<uint64_t>(high) << 32 | low;
}

// A warp for each row. A choice's place is left as its index among the rows that chose the same expert.
__global__ void route_kernel(Route op, int* loads) {
  begin_kernel();
  const int row = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  if (row >= op.logits.count) return;
  const int lane = threadIdx.x % kWarpSize;
  const float* logits = row_of<float>(op.logits, row);
  const int experts = op.logits.width;

  int chosen = 0;
  uint64_t previous = ~0ULL;
  for (int k = 0; k < op.top_k; ++k) {
    uint64_t best = 0;
#pragma unroll 4
    for (int expert = lane; expert < experts; expert += kWarpSize) {
      const uint64_t key = rank_key(logits[expert], expert);
      if (key < previous && key > best) best = key;
    }
    previous = warp_max_key(best);
    if (lane == k) chosen = expert_of(previous);
  }

  const bool holds_choice = lane < op.top_k;
  const int place = holds_choice ? atomicAdd(loads + chosen, 1) : 0;
  const float scale = op.expert_scale.data == nullptr ? 1.0F : row_of<float>(op.expert_scale, 0)[chosen];
  const float largest = __shfl_sync(kAllLanes, logits[chosen], 0);
  const float share = holds_choice ? expf(logits[chosen] - largest) : 0.0F;
  float total = op.renormalize ? share : 0.0F;
  if (!op.renormalize) {
    for (int expert = lane; expert < experts; expert += kWarpSize) total += expf(logits[expert] - largest);
  }
  total = warp_sum(total);
  if (holds_choice) op.choices[row * op.top_k + lane] = {chosen, share / total * scale, place};
}

__device__ float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

// One row's rank keys, spread over a warp. A key of 0 is below all others, and marks an expert that is no candidate.
struct WarpRow {
  uint64_t keys[kExpertsPerLane];

  static __device__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ int expert(int i) { return i * kWarpSize + lane(); }

  __device__ WarpRow(const Route& op, int row) {
    const float* logits = row_of<float>(op.logits, row);
    const float* bias = row_of<float>(op.sigmoid.bias, 0);
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      const int e = expert(i);
      keys[i] = e < op.logits.width ? rank_key(sigmoid(logits[e]) + bias[e], e) : 0;
    }
  }

  // The largest key below `limit` among the experts [begin, end).
  __device__ uint64_t best(uint64_t limit, int begin = 0, int end = kMaxSigmoidExperts) const {
    uint64_t largest = 0;
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      if (expert(i) >= begin && expert(i) < end && keys[i] < limit && keys[i] > largest) largest = keys[i];
    }
    return warp_max_key(largest);
  }

  template <class Predicate>
  __device__ void keep(Predicate is_candidate) {
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      if (keys[i] != 0 && !is_candidate(expert(i))) keys[i] = 0;
    }
  }

  // Writes the row's choices, with their places as route_kernel leaves them.
  __device__ void choose(const Route& op, int row, int* loads) const {
    int chosen = 0;
    uint64_t previous = ~0ULL;
    for (int k = 0; k < op.top_k; ++k) {
      previous = best(previous);
      if (lane() == k) chosen = expert_of(previous);
    }
    const bool holds_choice = lane() < op.top_k;
    const int place = holds_choice ? atomicAdd(loads + chosen, 1) : 0;
    const float score = holds_choice ? sigmoid(row_of<float>(op.logits, row)[chosen]) : 0.0F;
    const float total = op.renormalize ? warp_sum(score) + 1e-20F : 1.0F;
    if (holds_choice) op.choices[row * op.top_k + lane()] = {chosen, score / total * op.sigmoid.scale, place};
  }
};

// A warp for each row. Lane g ranks group g.
__global__ void route_in_groups_kernel(Route op, int* loads) {
  begin_kernel();
  const int row = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  if (row >= op.logits.count) return;
  WarpRow ranks(op, row);
  const int group_size = op.logits.width / op.sigmoid.groups;
  if (op.sigmoid.top_groups < op.sigmoid.groups) {
    uint64_t own = 0;
    for (int group = 0; group < op.sigmoid.groups; ++group) {
      const int begin = group * group_size;
      const uint64_t first = ranks.best(~0ULL, begin, begin + group_size);
      const uint64_t second = ranks.best(first, begin, begin + group_size);
      if (WarpRow::lane() == group) own = rank_key(value_of(first) + value_of(second), group);
    }
    int better = 0;
    for (int group = 0; group < op.sigmoid.groups; ++group) better += __shfl_sync(kAllLanes, own, group) > own;
    const uint32_t kept = __ballot_sync(kAllLanes, better < op.sigmoid.top_groups);
    ranks.keep([&](int expert) { return (kept >> expert / group_size & 1) != 0; });
  }
  ranks.choose(op, row, loads);
}

// A thread block for each block of rows. First thread e ranks expert e, and then each warp takes rows in turn.
__global__ void __launch_bounds__(kBlockRoutingThreads) route_in_blocks_kernel(Route op, int* loads) {
  __shared__ uint64_t expert_keys[kMaxSigmoidExperts];
  __shared__ bool kept[kMaxSigmoidExperts];
  begin_kernel();
  const int first = blockIdx.x * op.sigmoid.block_rows;
  const int end = min(first + op.sigmoid.block_rows, op.logits.count);
  const int expert = threadIdx.x;
  if (expert < op.logits.width) {
    float largest = -INFINITY;
#pragma unroll 8
    for (int row = first; row < end; ++row) largest = fmaxf(largest, row_of<float>(op.logits, row)[expert]);
    expert_keys[expert] = rank_key(sigmoid(largest) + row_of<float>(op.sigmoid.bias, 0)[expert], expert);
  }
  __syncthreads();
  if (expert < op.logits.width) {
    int better = 0;
#pragma unroll 8
    for (int other = 0; other < op.logits.width; ++other) better += expert_keys[other] > expert_keys[expert];
    kept[expert] = better < op.sigmoid.block_experts;
  }
  __syncthreads();
  for (int row = first + threadIdx.x / kWarpSize; row < end; row += kBlockRoutingThreads / kWarpSize) {
    WarpRow ranks(op, row);
    ranks.keep([&](int candidate) { return kept[candidate]; });
    ranks.choose(op, row, loads);
  }
}

}  // namespace

void route(Queue& queue, const Route& op) {
  if (op.logits.count == 0) return;
  if (op.top_k > kMaxTopK) reject("a row goes to {} experts; the GPU routes to {} at most", op.top_k, kMaxTopK);
  STRETTO_CHECK(op.top_k > 0 && op.top_k <= op.logits.width && op.logits.width <= kMaxExperts);
  const SigmoidRouting& rule = op.sigmoid;
  if (rule.bias && (op.logits.width > kMaxSigmoidExperts || rule.groups > kWarpSize)) {
    reject("a router has {} experts in {} groups; the GPU takes at most {} in {}", op.logits.width, rule.groups,
           kMaxSigmoidExperts, kWarpSize);
  }
  if (rule.bias && rule.block_rows > 0) {
    queue.launch("route", route_in_blocks_kernel, ceil_div(op.logits.count, rule.block_rows), kBlockRoutingThreads, 0,
                 op, queue.expert_loads());
  } else {
    queue.launch("route", rule.bias ? route_in_groups_kernel : route_kernel, ceil_div(op.logits.count, kWarps),
                 kWarps * kWarpSize, 0, op, queue.expert_loads());
  }
}

}  // namespace stretto::cuda
