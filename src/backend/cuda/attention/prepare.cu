// Normalizes and rotates heads, and stores them: queries as BF16 in a workspace, keys and values in their slots.
#include <cuda_fp8.h>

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
  PlaneLayout plane;
  int first_head;  // A row's heads are numbered through q, k and v.
  int end_head;
  const KvSlot* slots;
  uint16_t* queries;
};

__device__ int value_position(int lane) { return lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2; }

// Stores a warp's head with the smallest power of two as its scale that brings every value into FP8's range.
template <int kPerLane>
__device__ void store_fp8(const float (&x)[kPerLane], PlaneLayout layout, std::byte* plane, int slot, int position) {
  constexpr int kFloatBias = 127;
  constexpr int kLeastExponent = -100;
  constexpr int kMostExponent = kFloatBias - kE4m3Exponent;  // BF16 holds no larger factor for the widening.
  float largest = 0;
#pragma unroll
  for (const float value : x) largest = fmaxf(largest, fabsf(value));
  const int rounded_up = static_cast<int>((__float_as_uint(warp_max(largest) / kLargestE4m3) + 0x7FFFFF) >> 23);
  const int exponent = min(max(rounded_up - kFloatBias, kLeastExponent), kMostExponent);
  const auto power = [](int n) { return __int_as_float((kFloatBias + n) << 23); };
  auto* codes = reinterpret_cast<uint8_t*>(plane) + slot * layout.slot_bytes();
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (i * kWarpSize >= layout.size) break;
    codes[layout.fp8_position(i * kWarpSize + position)] =
        __nv_cvt_float_to_fp8(x[i] * power(-exponent), __NV_SATFINITE, __NV_E4M3);
  }
  const float widening = power(kE4m3Exponent + exponent);
  if (position == 0) *reinterpret_cast<uint32_t*>(plane + layout.scale_offset(slot)) = pack_bf16(widening, widening);
}

// A warp for each head, with dimensions lane, lane + 32, ... in each lane.
template <int kPerLane, bool kFp8>
__global__ void __launch_bounds__(kWarps* kWarpSize) prepare_kernel(Attention op, Preparation work) {
  __shared__ float normalized_heads[kWarps][kPerLane * kWarpSize];
  release_next_kernel();
  const auto [heads, kv_heads, size] = work.shape;
  const int group = heads / kv_heads;
  const int row = blockIdx.x;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  float* normalized = normalized_heads[warp];
  const KvSlot slot = work.slots[row];
  const PlaneLayout layout{work.plane.size, kFp8};
  const int end_head = slot.page == nullptr ? min(heads, work.end_head) : work.end_head;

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

#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const float sine = partners[i] > i * kWarpSize + lane ? -sines[i] : sines[i];
      const float turned = fmaf(normalized[partners[i]], sine, x[i] * cosines[i]);
      if (!is_value) x[i] = turned;
    }
    const int position = is_value ? value_position(lane) : lane;
    std::byte* plane = slot.page + op.layer_offset + (2 * index + is_value) * layout.bytes();
    if (kFp8 && !is_query) {
      store_fp8(x, layout, plane, slot.index, position);
      continue;
    }
    uint16_t* to =
        is_query ? work.queries + ((index / group * gridDim.x + row) * int64_t{group} + index % group) * layout.size
                 : reinterpret_cast<uint16_t*>(plane) + slot.index * layout.size;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (i * kWarpSize < layout.size) to[i * kWarpSize + position] = to_bf16(x[i]);
    }
  }
}

template <bool kFp8>
auto kernel_for(int size) {
  return size <= 128 ? prepare_kernel<4, kFp8> : size <= 256 ? prepare_kernel<8, kFp8> : prepare_kernel<16, kFp8>;
}

}  // namespace

void prepare_heads(Queue& queue, const Attention& op, uint16_t* queries) {
  const AttentionPlan& plan = *op.plan;
  const Preparation work{.shape = plan.shape,
                         .plane = plane_layout(queue.device(), plan.shape),
                         .first_head = op.q ? 0 : plan.shape.heads,
                         .end_head = plan.shape.heads + (op.k ? 2 * plan.shape.kv_heads : 0),
                         .slots = plan.slots,
                         .queries = queries};
  const int blocks_per_row = std::min(ceil_div(work.end_head - work.first_head, kWarps),
                                      ceil_div(kBlocksPerSm * queue.device().sm_count, plan.row_count));
  const auto kernel = work.plane.fp8 ? kernel_for<true>(work.plane.size) : kernel_for<false>(work.plane.size);
  queue.launch("prepare_heads", kernel, dim3(plan.row_count, blocks_per_row), kWarps * kWarpSize, 0, op, work);
}

}  // namespace stretto::cuda
