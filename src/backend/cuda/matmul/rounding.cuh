// Rounds rows of BF16 to FP8, each under its own scale.
#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/matmul/kernel.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace stretto::cuda {

inline constexpr int kRunColumns = 16;  // What a thread rounds at a time.

constexpr int count_runs(const Fp8Rows& rows) { return 2 * rows.codes.width / kRunColumns; }

// Eight columns of BF16, with zeros past the end of the row.
__device__ __forceinline__ uint4 load_columns(const Rows& x, int row, int column) {
  return column < x.width ? *reinterpret_cast<const uint4*>(row_of<uint16_t>(x, row) + column) : uint4{};
}

// Clears all but the first `count` of eight columns.
__device__ __forceinline__ uint4 first_columns(uint4 pairs, int count) {
  if (count >= 8) return pairs;
  const auto mask = [&](int pair) { return count > 2 * pair + 1 ? ~0U : count > 2 * pair ? 0xFFFFU : 0U; };
  return {pairs.x & mask(0), pairs.y & mask(1), pairs.z & mask(2), pairs.w & mask(3)};
}

// The bits of the largest magnitude in each half of the words.
__device__ __forceinline__ uint32_t largest_bits(uint32_t largest, uint4 pairs) {
  constexpr uint32_t kMagnitudes = 0x7FFF7FFF;
  return __vmaxu2(largest, __vmaxu2(__vmaxu2(pairs.x & kMagnitudes, pairs.y & kMagnitudes),
                                    __vmaxu2(pairs.z & kMagnitudes, pairs.w & kMagnitudes)));
}

// The scale of a row whose largest magnitude has these bits.
__device__ __forceinline__ float fp8_scale(uint32_t largest) {
  return fmaxf(low_bf16(largest) / kLargestE4m3, 0x1p-126F);
}

__device__ __forceinline__ uint32_t round_pairs(uint32_t first, uint32_t second, float inverse_scale) {
  const auto round = [&](uint32_t pair) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({low_bf16(pair) * inverse_scale, high_bf16(pair) * inverse_scale}, __NV_SATFINITE,
                                    __NV_E4M3);
  };
  return round(first) | round(second) << 16;
}

// Pairs of a run's first eight columns alternate with pairs of its last eight, because that is the order in which a
// thread of the matmul holds its weights.
__device__ __forceinline__ uint4 round_run(uint4 low, uint4 high, float inverse_scale) {
  const auto codes = [&](uint32_t first, uint32_t second) { return round_pairs(first, second, inverse_scale); };
  return {codes(low.x, high.x), codes(low.y, high.y), codes(low.z, high.z), codes(low.w, high.w)};
}

// `threads` threads round a row together, and `largest_of_all` gives each the largest of their arguments. A thread has
// kBatch runs on their way at once.
template <int kBatch, class Largest>
__device__ __forceinline__ void round_row(const Rows& x, int row, const Fp8Rows& out, int thread, int threads,
                                          Largest largest_of_all) {
  const int runs = count_runs(out);
  uint4 halves[2 * kBatch] = {};
  const auto load = [&](int first_run) {
    const auto column = [&](int i) { return (first_run + i / 2 * threads) * kRunColumns + i % 2 * 8; };
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) halves[i] = load_columns(x, row, column(i));
    if (x.width % 8 == 0) return;
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) halves[i] = first_columns(halves[i], x.width - column(i));
  };
  uint32_t largest = 0;
  int run = thread;
#pragma unroll 1
  for (; run < runs; run += kBatch * threads) {
    load(run);
    for (const uint4& pairs : halves) largest = largest_bits(largest, pairs);
  }
  largest = largest_of_all(max(largest & 0xFFFF, largest >> 16));

  const float scale = fp8_scale(largest);
  const float inverse = 1 / scale;
  if (thread == 0) out.scales[row] = scale;
  // The batches go backwards, since the last one is still in registers.
  auto* codes = reinterpret_cast<uint4*>(row_of<uint16_t>(out.codes, row));
#pragma unroll 1
  for (run -= kBatch * threads; run >= 0;) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (run + i * threads < runs) codes[run + i * threads] = round_run(halves[2 * i], halves[2 * i + 1], inverse);
    }
    run -= kBatch * threads;
    if (run >= 0) load(run);
  }
}

}  // namespace stretto::cuda
