// FP8 arithmetic in Hopper's matmul: the tensor cores multiply the weights' codes with rows that are rounded to FP8.
//
// It is row-invariant for three reasons. A row's scale comes from that row alone. The tensor cores' sums, which keep
// only 13 bits of fraction, move to F32 after every 128 columns. And every tile uses wgmma, since mma.sync sums FP8
// differently.
#pragma once

#include "backend/cuda/matmul/pipeline_sm90.cuh"

namespace stretto::cuda {

struct Fp8Arithmetic {
  static constexpr Kernels kKernels = Kernels::kSm90Fp8;
  static constexpr Packing kWeights = Packing::kFp8;  // Or block FP8, which is told apart as it runs.
  static constexpr int kStageBlocks = kGroupBlocks;

#if __CUDA_ARCH__ == 900
  static constexpr int kSteps = kGroupColumns / 32;  // An instruction takes 32 columns.

  // A matrix may end in half a stage. The first block then stands in for the second, whose columns of x are zeros.
  __device__ __forceinline__ static void load_operands(const PackedMatrix& weights, uint32_t codes, bool whole,
                                                       uint32_t (&operands)[kSteps][4]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t block = codes + (whole && step >= kSteps / 2 ? weights.block_bytes : 0);
      const uint4 words = load_shared(block + step % 2 * kCodePlaneBytes);
      operands[step][0] = words.x, operands[step][1] = words.y, operands[step][2] = words.z,
      operands[step][3] = words.w;
    }
  }

  // A wide tile has no registers for a whole second set of sums, so it takes its rows in parts.
  static constexpr int count_parts(int rows) { return rows <= 96 ? 1 : rows / 64; }

  // Each part is added to the sums while the tensor cores have the next. During the last part's turn they work for the
  // other warpgroup, and the next stage's operands arrive.
  template <int kRows, bool kBlockScales>
  __device__ __forceinline__ static void multiply_stages(const PackedMatrix& weights, Ring& ring, int blocks,
                                                         Sums<kRows>& sums) {
    constexpr int kParts = count_parts(kRows);
    constexpr int kPartRows = kRows / kParts;
    const uint32_t own_codes = held_thread_index() * 16;
    const uint32_t own_scales =
        code_bytes(Packing::kBlockFp8) + scale_offset<Packing::kBlockFp8>(weights, own_codes / 64);
    Sums<kPartRows> parts[2] = {};
    uint32_t operands[kSteps][4];
    float2 scales{1, 1};  // What block FP8 has on this stage for the thread's two weight rows.
    const auto start = [&](int part) {
      // Counting the earlier parts as steps leaves one addition for each instruction.
      const auto x = [&](int step) { return describe_operand(ring.x(), part * kPartRows * kSteps + step); };
      pin(parts[part % 2]);
      begin_wgmma();
      wgmma_fp8<false>(parts[part % 2], operands[0], x(0));
#pragma unroll
      for (int step = 1; step < kSteps; ++step) wgmma_fp8(parts[part % 2], operands[step], x(step));
      commit_wgmma();
    };
    const auto add = [&](int part) {
      pin(parts[part % 2]);
      for_each_sum<kPartRows>([&](int j, int i) {
        float& sum = sums[part * kPartRows / 8 + j][i];
        const float term = parts[part % 2][j][i];
        sum = kBlockScales ? fmaf(term, i < 2 ? scales.x : scales.y, sum) : sum + term;
      });
      pin(sums);
    };
    ring.await_full();
    load_operands(weights, ring.weights() + own_codes, blocks > 1, operands);
#pragma unroll 1
    do {
      pin(operands);
      start(0);
      if constexpr (kBlockScales) {
        scales.x = __uint_as_float(load_shared_word(ring.weights() + own_scales));
        scales.y = __uint_as_float(load_shared_word(ring.weights() + own_scales + 4));
      }
#pragma unroll
      for (int part = 1; part < kParts; ++part) {
        start(part);
        await_wgmma<1>();
        add(part - 1);
      }
      const uint32_t used = ring.free();
      ring.advance();
      blocks -= kStageBlocks;
      if (blocks > 0) ring.await_full();
      await_wgmma();
      ring.release(used);
      if (blocks > 0) load_operands(weights, ring.weights() + own_codes, blocks > 1, operands);
      add(kParts - 1);
    } while (blocks > 0);
  }

  template <int kRows>
  __device__ __forceinline__ static void multiply(const MatmulParams& matmul, const Item& /*item*/, Ring& ring,
                                                  int blocks, int /*warpgroup*/, Sums<kRows>& sums) {
    if (matmul.weights.scale_words > 0) return multiply_stages<kRows, true>(matmul.weights, ring, blocks, sums);
    multiply_stages<kRows, false>(matmul.weights, ring, blocks, sums);
  }

  // Puts the rows' own scales onto the sum of all splits.
  template <int kRows>
  __device__ __forceinline__ static void finish(const MatmulParams& matmul, const Item& item, Sums<kRows>& sums) {
    constexpr int kLoads = ceil_div(kRows, kWarpSize);
    const int lane = threadIdx.x % kWarpSize;
    float scales[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      scales[i] = matmul.x_scales[item.first_row + min(i * kWarpSize + lane, item.rows - 1)];
    }
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const int row = i / 2 * 8 + i % 2;
      const float scale = __shfl_sync(kAllLanes, scales[row / kWarpSize], row % kWarpSize + lane % 4 * 2);
      sums[i / 2][i % 2] *= scale;
      sums[i / 2][2 + i % 2] *= scale;
    }
  }
#endif
};

}  // namespace stretto::cuda
