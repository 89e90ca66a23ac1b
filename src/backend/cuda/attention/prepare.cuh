// Normalizes and rotates heads, and stores keys and values in their slots.
#pragma once

#include <cuda_fp8.h>

#include <numbers>

#include "backend/cuda/attention/plan.h"
#include "backend/cuda/ops/norm.cuh"
#include "backend/cuda/runtime/ptx.cuh"

namespace stretto::cuda {

// A warp takes a head in runs of this many dimensions, and each lane four neighbours of each run.
inline constexpr int kHeadRun = 4 * kWarpSize;

__device__ __forceinline__ int lane_dimension(int i) { return i / 4 * kHeadRun + threadIdx.x % kWarpSize * 4 + i % 4; }

// Where a plane has this dimension of a head. Pairs of dimensions stay together.
__device__ __forceinline__ int plane_position(unsigned dimension, bool is_value) {
  return is_value ? dimension / 32 * 32 + dimension % 8 / 2 * 8 + dimension % 32 / 8 * 2 + dimension % 2 : dimension;
}

// Stores a warp's head with the smallest power of two as its scale that brings every value into FP8's range.
template <int kPerLane>
__device__ void store_fp8(const float (&x)[kPerLane], PlaneLayout layout, std::byte* plane, int slot, bool is_value) {
  constexpr int kFloatBias = 127;
  constexpr int kLeastExponent = -100;
  constexpr int kMostExponent = kFloatBias - kE4m3Exponent;  // BF16 holds no larger factor for the widening.
  float largest = 0;
#pragma unroll
  for (const float value : x) largest = fmaxf(largest, fabsf(value));
  const int rounded_up = static_cast<int>((__float_as_uint(warp_max(largest) / kLargestE4m3) + 0x7FFFFF) >> 23);
  const int exponent = min(max(rounded_up - kFloatBias, kLeastExponent), kMostExponent);
  const auto power = [](int n) { return __int_as_float((kFloatBias + n) << 23); };
#pragma unroll
  for (int i = 0; i < kPerLane; i += 2) {
    if (lane_dimension(i) >= layout.size) break;
    const unsigned position = plane_position(lane_dimension(i), is_value);
    *reinterpret_cast<uint16_t*>(plane + layout.offset(slot, position / 16) + position % 16) =
        __nv_cvt_float2_to_fp8x2({x[i] * power(-exponent), x[i + 1] * power(-exponent)}, __NV_SATFINITE, __NV_E4M3);
  }
  const float widening = power(kE4m3Exponent + exponent);
  if (lane_dimension(0) == 0)
    *reinterpret_cast<uint32_t*>(plane + layout.scale_offset(slot)) = pack_bf16(widening, widening);
}

// A warp's work on the heads of one row, which are numbered through q, k and v, and have at most kSize dimensions.
template <int kSize>
class HeadPreparer {
 public:
  static constexpr int kPerLane = round_up(kSize, kHeadRun) / kWarpSize;
  using Exchange = float[kPerLane * kWarpSize];

  struct Head {
    float x[kPerLane];
    float weight[kPerLane];
  };

  // `exchange` is the warp's own shared memory for a head. This much may come before `await_inputs`.
  __device__ HeadPreparer(const Attention& op, const AttentionShape& shape, int row, Exchange& exchange)
      : op_(op), shape_(shape), row_(row), exchange_(exchange) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int half = max(op.rotation.span / 2, 1);
      const int dimension = lane_dimension(i);
      const int halves = dimension / half;
      pairs_[i] = dimension - (halves + 1) / 2 * half;
      const bool turns = dimension < shape.head_size && 2 * pairs_[i] < op.rotation.angles.width;
      partners_[i] = dimension + (!turns ? 0 : halves % 2 == 0 ? half : -half);
    }
  }

  __device__ void load_angles() {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const bool turns = partners_[i] != lane_dimension(i);
      const float2 angle =
          turns ? reinterpret_cast<const float2*>(row_of<float>(op_.rotation.angles, row_))[pairs_[i]] : float2{1, 0};
      cosines_[i] = angle.x;
      sines_[i] = angle.y;
    }
    row_scale_ = op_.row_scales.size > 0 ? op_.row_scales.data[row_] : 1;
  }

  __device__ Head load(int head) const {
    const float* from = is_query(head)   ? row_of<float>(op_.q, row_)
                        : is_value(head) ? row_of<float>(op_.v, row_)
                                         : row_of<float>(op_.k, row_);
    const float* weights = norm_weights(head);
    const int size = shape_.head_size;
    Head values;
#pragma unroll
    for (int i = 0; i < kPerLane; i += 4) {
      unpack(load_quad<true>(from + index(head) * size, lane_dimension(i), size, 0), values.x + i);
      unpack(load_quad<true>(weights, lane_dimension(i), size, 1), values.weight + i);
    }
    return values;
  }

  // Queries come out scaled to give logits in base 2.
  __device__ void transform(int head, Head& values) const {
    float factor = is_query(head) ? op_.scale * row_scale_ * std::numbers::log2e_v<float> : 1;
    if (is_value(head) ? op_.normalize_v : norm_weights(head) != nullptr) {
      float squares = 0;
#pragma unroll
      for (const float value : values.x) squares = fmaf(value, value, squares);
      factor *= rsqrtf(warp_sum(squares) / static_cast<float>(shape_.head_size) + op_.epsilon);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      exchange_[place_of(lane_dimension(i))] = values.x[i] *= factor * values.weight[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const float sine = partners_[i] > lane_dimension(i) ? -sines_[i] : sines_[i];
      const float turned = fmaf(exchange_[place_of(partners_[i])], sine, values.x[i] * cosines_[i]);
      if (!is_value(head)) values.x[i] = turned;
    }
  }

  __device__ void store_kv(int head, const Head& values, PlaneLayout layout, KvSlot slot) const {
    std::byte* plane = slot.page + op_.layer_offset + (2 * index(head) + is_value(head)) * layout.bytes();
    if (layout.fp8) return store_fp8(values.x, layout, plane, slot.index, is_value(head));
    store_swizzled(values, layout.size, plane, slot.index, is_value(head));
  }

  __device__ static void store_swizzled(const Head& values, int padded_size, std::byte* rows, int row, bool is_value) {
#pragma unroll
    for (int i = 0; i < kPerLane; i += 2) {
      if (lane_dimension(i) >= padded_size) break;
      const unsigned position = plane_position(lane_dimension(i), is_value);
      std::byte* piece = rows + swizzled_offset(padded_size, row, position / 8);
      reinterpret_cast<uint32_t*>(piece)[position % 8 / 2] = pack_bf16(values.x[i], values.x[i + 1]);
    }
  }

 private:
  __device__ static void unpack(float4 quad, float* to) {
    to[0] = quad.x, to[1] = quad.y, to[2] = quad.z, to[3] = quad.w;
  }

  // In the exchange, neighbouring lanes' values lie in neighbouring banks.
  __device__ static int place_of(unsigned dimension) {
    return dimension / kHeadRun * kHeadRun + dimension % 4 * kWarpSize + dimension % kHeadRun / 4;
  }

  __device__ bool is_query(int head) const { return head < shape_.heads; }
  __device__ bool is_value(int head) const { return head >= shape_.heads + shape_.kv_heads; }
  __device__ int index(int head) const {
    return head - (is_query(head) ? 0 : is_value(head) ? shape_.heads + shape_.kv_heads : shape_.heads);
  }
  __device__ const float* norm_weights(int head) const {
    return reinterpret_cast<const float*>(is_query(head)   ? op_.q_norm.data
                                          : is_value(head) ? nullptr
                                                           : op_.k_norm.data);
  }

  const Attention& op_;
  AttentionShape shape_;
  int row_;
  float* exchange_;
  int pairs_[kPerLane];
  int partners_[kPerLane];  // The dimension itself where it does not turn.
  float cosines_[kPerLane];
  float sines_[kPerLane];
  float row_scale_;
};

}  // namespace stretto::cuda
