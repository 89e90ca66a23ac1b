#include <cfloat>

#include "backend/cuda/ops/drafting.h"
#include "backend/cuda/runtime/ptx.cuh"
#include "base/keyed_random.h"
#include "base/rounding.h"

namespace stretto::cuda {
namespace {

constexpr int kConvolutionThreads = 256;

// A thread block takes one row of logits, which the matmul before it has left in L2. Thread t reads the elements t,
// t + kThreads and so on, and loads kBatch of them before it uses any, to hide their latency.
constexpr int kThreads = 1024;
constexpr int kBatch = 16;

__global__ void convolve_kernel(BlockConvolution op, int groups) {
  begin_kernel();
  const int row = blockIdx.x;
  const int column = blockIdx.y * kConvolutionThreads + threadIdx.x;
  if (column >= op.x.width) return;
  const int group = column / (op.x.width / groups);
  float sum = op.accumulate ? load_element(op.out, row, column) : 0.0F;
  for (int tap = 0; tap < op.base.count && tap <= op.slots.data[row]; ++tap) {
    const float weight = row_of<float>(op.base, tap)[column] + row_of<float>(op.dynamic, row)[tap * groups + group];
    sum += weight * load_element(op.x, row - tap, column);
  }
  store_element(op.out, row, column, sum);
}

// Calls visit(index, z[index]) for this thread's elements.
template <class Visit>
__device__ void for_each_logit(const float* z, int size, Visit visit) {
  for (int first = threadIdx.x; first < size; first += kBatch * kThreads) {
    float values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = first + i * kThreads < size ? z[first + i * kThreads] : 0.0F;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads < size) visit(first + i * kThreads, values[i]);
    }
  }
}

// Larger for a larger value, and among equal ones for the lower index. It is 0 for NaN and -infinity.
__device__ uint64_t rank_key(float value, int index) {
  if (!(value >= -FLT_MAX)) return 0;
  const uint32_t bits = __float_as_uint(value + 0.0F);  // The sum turns -0 into 0.
  return static_cast<uint64_t>(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~static_cast<uint32_t>(index);
}

__device__ int index_of(uint64_t key) { return static_cast<int>(~static_cast<uint32_t>(key)); }
__device__ uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

// Every thread of the block gets the result.
template <class T, class Combine>
__device__ T reduce_block(T value, Combine combine) {
  static_assert(kThreads == kWarpSize * kWarpSize);
  __shared__ T of_warps[kWarpSize];
  const auto reduce_warp = [&] {
    for (int step = kWarpSize / 2; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  };
  reduce_warp();
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = of_warps[threadIdx.x % kWarpSize];
  __syncthreads();
  reduce_warp();
  return value;
}

__device__ uint64_t largest_in_block(uint64_t key) {
  return reduce_block(key, [](uint64_t a, uint64_t b) { return larger(a, b); });
}

// The key of the largest of this thread's elements.
__device__ uint64_t own_largest(const float* z, int size) {
  float largest = -INFINITY;
  int at = 0;
  for_each_logit(z, size, [&](int index, float value) {
    at = value > largest ? index : at;
    largest = fmaxf(largest, value);
  });
  return rank_key(largest, at);
}

// Gives the row's keys from the largest down, one for each call, and 0 once there is none. `own` starts as own_largest.
// The whole block looks through the elements of the thread whose key was taken, for its next one.
__device__ uint64_t take_largest(const float* z, int size, uint64_t& own) {
  const uint64_t taken = largest_in_block(own);
  if (taken == 0) return 0;
  const int owner = index_of(taken) % kThreads;
  uint64_t next = 0;
  for (int index = owner + threadIdx.x * kThreads; index < size; index += kThreads * kThreads) {
    if (const uint64_t key = rank_key(z[index], index); key < taken) next = larger(next, key);
  }
  next = largest_in_block(next);
  if (threadIdx.x == owner) own = next;
  return taken;
}

__global__ void __launch_bounds__(kThreads) limit_kernel(LimitLogits op) {
  begin_kernel();
  float* z = row_of<float>(op.logits, blockIdx.x);
  const int size = op.logits.width;
  if (op.soft_cap > 0) {
    for_each_logit(z, size, [&](int index, float value) { z[index] = op.soft_cap * tanhf(value / op.soft_cap); });
  }
  if (op.top_k == 0) return;
  uint64_t own = own_largest(z, size);
  uint64_t last = 0;
  for (int k = 0; k < op.top_k; ++k) last = take_largest(z, size, own);
  if (last == 0) return;
  const float floor = z[index_of(last)];
  for_each_logit(z, size, [&](int index, float value) {
    if (value < floor) z[index] = -INFINITY;
  });
}

__global__ void __launch_bounds__(kThreads) pick_kernel(PickDrafts op, Score* scores) {
  begin_kernel();
  const float* z = row_of<float>(op.logits, blockIdx.x);
  const int size = op.logits.width;
  const DraftPick pick = op.picks.data[blockIdx.x];
  const auto token_of = [&](int index) { return op.token_ids.size > 0 ? op.token_ids.data[index] : index; };
  Score& score = scores[pick.score];
  if (threadIdx.x == 0) score = Score{};

  uint64_t own = own_largest(z, size);
  const uint64_t best_key = largest_in_block(own);
  if (best_key == 0) return;
  const int best = index_of(best_key);
  const float largest = z[best];

  // A logit below `floor` cannot win whatever it draws.
  const bool samples = pick.temperature > 0;
  const float floor = samples ? largest - pick.temperature * pick.noise_weight * (kMaxGumbel - kMinGumbel) : INFINITY;
  float sum = 0;
  uint64_t drawn_key = 0;
  for_each_logit(z, size, [&](int index, float value) {
    sum += __expf(value - largest);
    if (!(value >= floor)) return;
    const float noisy = (value - largest) / pick.temperature + pick.noise_weight * gumbel(pick.key, token_of(index));
    drawn_key = larger(drawn_key, rank_key(noisy, index));
  });
  const float normalizer = largest + logf(reduce_block(sum, [](float a, float b) { return a + b; }));
  drawn_key = largest_in_block(drawn_key);

  if (threadIdx.x == 0) {
    const int drawn = drawn_key != 0 ? index_of(drawn_key) : best;
    score.token = token_of(drawn);
    score.logprob = z[drawn] - normalizer;
    score.best = token_of(best);
    score.best_logprob = largest - normalizer;
    if (op.confidence.data != nullptr) {
      score.probability = 1 / (1 + expf(-(*row_of<float>(op.confidence, blockIdx.x) + op.confidence_bias)));
    }
  }
  for (int rank = 0; rank < pick.alternatives; ++rank) {
    const uint64_t key = take_largest(z, size, own);
    if (key == 0) return;
    if (threadIdx.x == 0) score.alternatives[rank] = {token_of(index_of(key)), z[index_of(key)] - normalizer};
  }
}

}  // namespace

void convolve_block(Queue& queue, const BlockConvolution& op) {
  if (op.x.count == 0) return;
  queue.launch("convolve block", convolve_kernel, dim3(op.x.count, ceil_div(op.x.width, kConvolutionThreads)),
               kConvolutionThreads, 0, op, op.dynamic.width / op.base.count);
}

void limit_logits(Queue& queue, const LimitLogits& op) {
  if (op.logits.count > 0) queue.launch("limit logits", limit_kernel, op.logits.count, kThreads, 0, op);
}

void pick_drafts(Queue& queue, const PickDrafts& op) {
  if (op.logits.count == 0) return;
  queue.launch("pick drafts", pick_kernel, op.logits.count, kThreads, 0, op, queue.claim_scores(0, op.scores));
}

}  // namespace stretto::cuda
