#include "backend/cuda/ops/route.h"
#include "backend/cuda/runtime/ptx.cuh"
#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kMaxTopK = kWarpSize;  // A lane holds a choice.

// Larger for a larger logit, and among equal ones for the lower expert. No two are equal, even with NaN about.
__device__ uint64_t rank_key(float logit, int expert) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);  // The sum turns -0 into 0.
  return static_cast<uint64_t>(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~static_cast<uint32_t>(expert);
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
    const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(best >> 32));
    const uint32_t low = __reduce_max_sync(kAllLanes, best >> 32 == high ? static_cast<uint32_t>(best) : 0U);
    previous = static_cast<uint64_t>(high) << 32 | low;
    if (lane == k) chosen = static_cast<int>(~low);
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

}  // namespace

void route(Queue& queue, const Route& op) {
  if (op.logits.count == 0) return;
  if (op.top_k > kMaxTopK) reject("a row goes to {} experts; the GPU routes to {} at most", op.top_k, kMaxTopK);
  STRETTO_CHECK(op.top_k > 0 && op.top_k <= op.logits.width && op.logits.width <= kMaxExperts);
  queue.launch("route", route_kernel, ceil_div(op.logits.count, kWarps), kWarps * kWarpSize, 0, op,
               queue.expert_loads());
}

}  // namespace stretto::cuda
