#include "backend/cuda/experts/route.h"

#include <algorithm>

#include "backend/cuda/matmul/rounding.cuh"
#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kBlockRoutingWarps = 8;

__device__ int lane() { return threadIdx.x % kWarpSize; }

__device__ float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

// An integer that compares as `value` does. It is never 0, even for NaN, since 0 marks what is no candidate.
__device__ uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // The sum turns -0 into 0.
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1U);
}

__device__ float value_of(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7FFFFFFF : ~key); }

// Routes one row with one warp. Lane l has the experts l, l + 32, and so on.
class RowRouter {
 public:
  // `keys` is shared memory with a word for each expert.
  __device__ RowRouter(const Route& op, int row, uint32_t* keys)
      : op_(op), row_(row), experts_(op.logits.width), logits_(row_of<float>(op.logits, row)), keys_(keys) {
    const float* bias = row_of<float>(op.sigmoid.bias, 0);
    constexpr int kBatch = 8;
    for (int first = lane(); first < experts_; first += kBatch * kWarpSize) {
      float logits[kBatch];
      float biases[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int expert = min(first + i * kWarpSize, experts_ - 1);
        logits[i] = logits_[expert];
        biases[i] = bias != nullptr ? bias[expert] : 0;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int expert = first + i * kWarpSize;
        if (expert < experts_) keys_[expert] = key_of(bias != nullptr ? sigmoid(logits[i]) + biases[i] : logits[i]);
      }
    }
    __syncwarp();
  }

  template <class Predicate>
  __device__ void keep(Predicate is_candidate) {
    for (int expert = lane(); expert < experts_; expert += kWarpSize) {
      if (!is_candidate(expert)) keys_[expert] = 0;
    }
  }

  // A team of lanes takes each group.
  __device__ void keep_best_groups() {
    const int groups = op_.sigmoid.groups;
    const int size = experts_ / groups;
    const int team_bits = 31 - __clz(kWarpSize / groups);
    const int group = lane() >> team_bits;
    const int member = lane() - (group << team_bits);
    const int end = group < groups ? (group + 1) * size : 0;
    uint32_t first = 0;
    uint32_t second = 0;
    const auto meet = [&](uint32_t key) {
      second = max(second, min(first, key));
      first = max(first, key);
    };
#pragma unroll 4
    for (int expert = group * size + member; expert < end; expert += 1 << team_bits) meet(keys_[expert]);
    for (int bit = 0; bit < team_bits; ++bit) {
      const uint32_t other_second = __shfl_xor_sync(kAllLanes, second, 1 << bit);
      meet(__shfl_xor_sync(kAllLanes, first, 1 << bit));
      second = max(second, other_second);
    }
    const uint32_t own = key_of(value_of(first) + value_of(second));
    int better = 0;
#pragma unroll 4
    for (int other = 0; other < groups; ++other) {
      const uint32_t key = __shfl_sync(kAllLanes, own, other << team_bits);
      better += key > own || (key == own && other < group);
    }
    __syncwarp();
    if (better >= op_.sigmoid.top_groups) {
      for (int expert = group * size + member; expert < end; expert += 1 << team_bits) keys_[expert] = 0;
    }
    __syncwarp();
  }

  __device__ void choose(const ExpertRows& routed) {
    const int chosen = experts_ <= 4 * kWarpSize ? rank<4>() : experts_ <= 8 * kWarpSize ? rank<8>() : rank<32>();
    const bool holds_choice = lane() < op_.top_k;
    const int place = holds_choice ? atomicAdd(routed.loads + chosen, 1) : 0;
    const float weight = op_.sigmoid.bias.data != nullptr ? sigmoid_weight(chosen) : softmax_weight(chosen);
    if (!holds_choice) return;
    op_.choices[row_ * op_.top_k + lane()] = {chosen, weight};
    routed.members[chosen * routed.rows + place] = row_ * kMaxTopK + lane();
  }

 private:
  // Gives lane k the k-th best expert, the lower first on ties.
  template <int kPerLane>
  __device__ int rank() const {
    uint32_t keys[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = i * kWarpSize + lane() < experts_ ? keys_[i * kWarpSize + lane()] : 0;
    int chosen = 0;
#pragma unroll 1
    for (int k = 0; k < op_.top_k; ++k) {
      uint32_t best = 0;
      for (const uint32_t key : keys) best = max(best, key);
      uint32_t own = 0;
#pragma unroll
      for (int i = kPerLane - 1; i >= 0; --i) own = keys[i] == best ? i * kWarpSize + lane() : own;
      const uint32_t winner = __reduce_min_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best) ? own : ~0U);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) keys[i] = i * kWarpSize + lane() == winner ? 0 : keys[i];
      if (lane() == k) chosen = winner;
    }
    return chosen;
  }

  __device__ float softmax_weight(int chosen) const {
    const float scale = op_.expert_scale.data != nullptr ? row_of<float>(op_.expert_scale, 0)[chosen] : 1.0F;
    const float largest = __shfl_sync(kAllLanes, logits_[chosen], 0);
    const float share = lane() < op_.top_k ? expf(logits_[chosen] - largest) : 0.0F;
    float total = op_.renormalize ? share : 0.0F;
    if (!op_.renormalize) {
      for (int expert = lane(); expert < experts_; expert += kWarpSize) total += expf(logits_[expert] - largest);
    }
    return share / warp_sum(total) * scale;
  }

  __device__ float sigmoid_weight(int chosen) const {
    const float score = lane() < op_.top_k ? sigmoid(logits_[chosen]) : 0.0F;
    return score / (op_.renormalize ? warp_sum(score) + 1e-20F : 1.0F) * op_.sigmoid.scale;
  }

  const Route& op_;
  int row_;
  int experts_;
  const float* logits_;
  uint32_t* keys_;
};

// Lets the next kernel start, and asks for the router's small weights while the last one ends. Returns whether this
// block routes: those with a y round rows instead.
__device__ bool begin_routing(const Route& op, const Roundings& roundings) {
  release_next_kernel();
  const float* weights = row_of<float>(op.sigmoid.bias.data != nullptr ? op.sigmoid.bias : op.expert_scale, 0);
  if (const int at = threadIdx.x * 8; weights != nullptr && at < op.logits.width) prefetch_to_l2(weights + at);
  await_inputs();
  if (blockIdx.y == 0) return true;
  const Rounding& rounding = roundings[blockIdx.y - 1];
  const int warps = blockDim.x / kWarpSize;
  for (int row = blockIdx.x * warps + threadIdx.x / kWarpSize; row < rounding.x.count; row += gridDim.x * warps) {
    round_row</*kBatch=*/6>(rounding.x, row, rounding.out, lane(), kWarpSize,
                            [](uint32_t largest) { return __reduce_max_sync(kAllLanes, largest); });
  }
  return false;
}

// A warp for each row.
__global__ void route_kernel(const __grid_constant__ Route op, ExpertRows routed,
                             const __grid_constant__ Roundings roundings) {
  extern __shared__ uint32_t keys[];  // [warps, experts].
  if (!begin_routing(op, roundings)) return;
  const int warp = threadIdx.x / kWarpSize;
  const int row = blockIdx.x * kWarps + warp;
  if (row >= op.logits.count) return;
  RowRouter router(op, row, keys + warp * op.logits.width);
  if (op.sigmoid.bias.data != nullptr && op.sigmoid.top_groups < op.sigmoid.groups) router.keep_best_groups();
  router.choose(routed);
}

// The experts that a block of rows may use are few and the same for all its rows, so each thread block that routes
// some of them works them out again.
__global__ void route_in_blocks_kernel(const __grid_constant__ Route op, ExpertRows routed,
                                       const __grid_constant__ Roundings roundings) {
  extern __shared__ uint32_t keys[];  // [warps + 2, experts].
  if (!begin_routing(op, roundings)) return;
  const int experts = op.logits.width;
  uint32_t* const block_keys = keys + kBlockRoutingWarps * experts;
  uint32_t* const better = block_keys + experts;
  const int parts = ceil_div(op.sigmoid.block_rows, kBlockRoutingWarps);
  const int first = blockIdx.x / parts * op.sigmoid.block_rows;
  const int end = min(first + op.sigmoid.block_rows, op.logits.count);
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    float largest = -INFINITY;
#pragma unroll 16
    for (int row = first; row < end; ++row) largest = fmaxf(largest, row_of<float>(op.logits, row)[expert]);
    block_keys[expert] = key_of(sigmoid(largest) + row_of<float>(op.sigmoid.bias, 0)[expert]);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    const uint32_t own = block_keys[expert];
    int count = 0;
#pragma unroll 8
    for (int other = 0; other < experts; ++other) count += block_keys[other] > own - (other < expert);
    better[expert] = count;
  }
  __syncthreads();
  const int warp = threadIdx.x / kWarpSize;
  const int row = first + blockIdx.x % parts * kBlockRoutingWarps + warp;
  if (row >= end) return;
  RowRouter router(op, row, keys + warp * experts);
  router.keep([&](int expert) { return better[expert] < op.sigmoid.block_experts; });
  router.choose(routed);
}

}  // namespace

void route(Queue& queue, const Route& op, const ExpertRows& routed, const Roundings& roundings) {
  const int experts = op.logits.width;
  const SigmoidRouting& rule = op.sigmoid;
  if (op.top_k > kMaxTopK) reject("a row goes to {} experts; the GPU routes to {} at most", op.top_k, kMaxTopK);
  if (rule.bias && rule.groups > kWarpSize) {
    reject("a router has {} groups of experts; the GPU takes at most {}", rule.groups, kWarpSize);
  }
  STRETTO_CHECK(op.top_k > 0 && op.top_k <= experts && experts <= kWarpSize * kWarpSize);
  const int layers = roundings[1].x ? 3 : roundings[0].x ? 2 : 1;
  const int row_bytes = experts * sizeof(uint32_t);
  if (rule.bias && rule.block_rows > 0) {
    const int blocks = ceil_div(op.logits.count, rule.block_rows) * ceil_div(rule.block_rows, kBlockRoutingWarps);
    queue.launch("route", route_in_blocks_kernel, dim3(blocks, layers), kBlockRoutingWarps * kWarpSize,
                 (kBlockRoutingWarps + 2) * row_bytes, op, routed, roundings);
  } else {
    queue.launch("route", route_kernel, dim3(ceil_div(op.logits.count, kWarps), layers), kWarps * kWarpSize,
                 kWarps * row_bytes, op, routed, roundings);
  }
}

}  // namespace stretto::cuda
