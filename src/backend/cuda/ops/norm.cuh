// The arithmetic of an RMS norm, for the kernels that must agree on its bits.
//
// Thread t of `norm_threads` sums the squares of its quads, t and then t + threads, each warp adds its threads' sums
// with `warp_sum`, and the warps' sums are added in the same way.
#pragma once

#include "backend/cuda/ops/norm.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace stretto::cuda {

// Columns [column, column + 4) of `size` values, with `missing` past the end or if there are none.
template <bool kAligned>
__device__ float4 load_quad(const float* values, int column, int size, float missing) {
  if (values == nullptr || column >= size) return {missing, missing, missing, missing};
  if constexpr (kAligned) return *reinterpret_cast<const float4*>(values + column);
  const auto at = [&](int i) { return column + i < size ? values[column + i] : missing; };
  return {at(0), at(1), at(2), at(3)};
}

using WarpSums = float[kMaxNormThreads / kWarpSize];

__device__ __forceinline__ float block_sum(float value, WarpSums& sums) {
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_sum(value);
  if (lane == 0) sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / kWarpSize ? sums[lane] : 0.0F);
}

__device__ __forceinline__ float sum_of_squares(float4 x) {
  return fmaf(x.x, x.x, x.y * x.y) + fmaf(x.z, x.z, x.w * x.w);
}

__device__ __forceinline__ float4 scaled(const Norm& op, float inverse, float4 x, float4 weight, float4 residual) {
  const auto one = [&](float value, float w, float r) { return op.scale * fmaf(value * inverse, w, r); };
  return {one(x.x, weight.x, residual.x), one(x.y, weight.y, residual.y), one(x.z, weight.z, residual.z),
          one(x.w, weight.w, residual.w)};
}

}  // namespace stretto::cuda
