// Normalizes and rotates heads, and stores them as BF16: queries in a workspace, keys and values in their slots.
#include <numbers>

#include "backend/cuda/attention/plan.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace stretto::cuda {
namespace {

constexpr int kWarps = 4;

// Beyond this many blocks for each SM, a warp takes several heads and reuses its angles.
constexpr int kBlocksPerSm = 16;

struct Preparation {
  AttentionShape shape;
  int padded_size;
  int first_head;  // A row's heads are numbered through q, k and v.
  int end_head;
  std::byte* const* slots;
  uint16_t* queries;
};

__device__ int value_position(int lane) { return lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2; }

// A warp for each head, with dimensions lane, lane + 32, ... in each lane.
template <int kPerLane>
__global__ void __launch_bounds__(kWarps* kWarpSize) prepare_kernel(Attention op, Preparation work) {
  __shared__ float normalized_heads[kWarps][kPerLane * kWarpSize];
  release_next_kernel();
  const auto [heads, kv_heads, size] = work.shape;
  const int group = heads / kv_heads;
  const int row = blockIdx.x;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  float* normalized = normalized_heads[warp];
  std::byte* slot = work.slots[row];
  const int end_head = slot == nullptr ? min(heads, work.end_head) : work.end_head;

  int pairs[kPerLane];
  int partners[kPerLane];  // The dimension itself where it does not turn.
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int dimension = i * kWarpSize + lane;
    const int half = max(op.rotation.span / 2, 1);
    const int halves = dimension / half;
    pairs[i] = dimension - (halves + 1) / 2 * half;
    const bool turns = dimension < size && 2 * pairs[i] < op.rotation.angles.width;
    partners[i] = dimension + (!turns ? 0 : halves % 2 == 0 ? half : -half);
  }

  await_inputs();
  float cosines[kPerLane];
  float sines[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const bool turns = partners[i] != i * kWarpSize + lane;
    cosines[i] = turns ? row_of<float>(op.rotation.angles, row)[2 * pairs[i]] : 1;
    sines[i] = turns ? row_of<float>(op.rotation.angles, row)[2 * pairs[i] + 1] : 0;
  }
  const float row_scale = op.row_scales.size > 0 ? op.row_scales.data[row] : 1;

  for (int head = work.first_head + blockIdx.y * kWarps + warp; head < end_head; head += gridDim.y * kWarps) {
    const bool is_query = head < heads;
    const bool is_value = head >= heads + kv_heads;
    const int index = head - (is_query ? 0 : is_value ? heads + kv_heads : heads);
    const float* from = is_query   ? row_of<float>(op.q, row)
                        : is_value ? row_of<float>(op.v, row)
                                   : row_of<float>(op.k, row);
    const auto* weights = reinterpret_cast<const float*>(is_query   ? op.q_norm.data
                                                         : is_value ? nullptr
                                                                    : op.k_norm.data);

    float x[kPerLane];
    float weight[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int dimension = i * kWarpSize + lane;
      x[i] = dimension < size ? from[index * size + dimension] : 0;
      weight[i] = dimension < size && weights != nullptr ? weights[dimension] : 1;
    }
    float factor = is_query ? op.scale * row_scale * std::numbers::log2e_v<float> : 1;
    if (is_value ? op.normalize_v : weights != nullptr) {
      float squares = 0;
#pragma unroll
      for (const float value : x) squares = fmaf(value, value, squares);
      factor *= rsqrtf(warp_sum(squares) / static_cast<float>(size) + op.epsilon);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) normalized[i * kWarpSize + lane] = x[i] *= factor * weight[i];
    __syncwarp();

    uint16_t* to = is_query ? work.queries + ((index / group * gridDim.x + row) * int64_t{group} + index % group) *
                                                 work.padded_size
                            : reinterpret_cast<uint16_t*>(slot + op.layer_offset) +
                                  (2 * index + is_value) * kPageSlots * work.padded_size;
    to += is_value ? value_position(lane) : lane;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const float sine = partners[i] > i * kWarpSize + lane ? -sines[i] : sines[i];
      const float turned = fmaf(normalized[partners[i]], sine, x[i] * cosines[i]);
      if (i * kWarpSize < work.padded_size) to[i * kWarpSize] = to_bf16(is_value ? x[i] : turned);
    }
  }
}

}  // namespace

void prepare_heads(Queue& queue, const Attention& op, uint16_t* queries) {
  const AttentionPlan& plan = *op.plan;
  const Preparation work{.shape = plan.shape,
                         .padded_size = kAttentionTilings[plan.tiling].size,
                         .first_head = op.q ? 0 : plan.shape.heads,
                         .end_head = plan.shape.heads + (op.k ? 2 * plan.shape.kv_heads : 0),
                         .slots = plan.slots,
                         .queries = queries};
  const int blocks_per_row = std::min(ceil_div(work.end_head - work.first_head, kWarps),
                                      ceil_div(kBlocksPerSm * queue.device().sm_count, plan.row_count));
  const auto kernel = work.padded_size <= 128   ? prepare_kernel<4>
                      : work.padded_size <= 256 ? prepare_kernel<8>
                                                : prepare_kernel<16>;
  queue.launch("prepare_heads", kernel, dim3(plan.row_count, blocks_per_row), kWarps * kWarpSize, 0, op, work);
}

}  // namespace stretto::cuda
