// Stages of several blocks of weights, as `narrow_stage_blocks` counts them.
#pragma once

#include "backend/cuda/experts/kernel.h"
#include "backend/cuda/matmul/bf16_sm80.cuh"
#include "backend/cuda/matmul/ring.cuh"

namespace stretto::cuda {

// Multiplies kBlocks blocks that follow one another with mma.sync.
template <Packing kPacking, bool kF16Scales, int kRows>
class MmaStages {
 public:
  template <int kBlocks>
  __device__ __forceinline__ void multiply(const PackedMatrix& weights, uint32_t first, uint32_t x, Sums<kRows>& sums) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      blocks_.multiply(weights, first + i * weights.block_bytes, x + i * kRows * kRowBytes, sums);
  }

  __device__ __forceinline__ void finish(Sums<kRows>& sums) const {
    static_assert(!pairs_warps(kRows));
    blocks_.finish(/*room=*/0, sums);
  }

 private:
  BlockMultiplier<kPacking, kF16Scales, kRows> blocks_;
};

// The part of a Block (pipeline.cuh) that lays out and multiplies such stages. x lies at a stage's end, which is where
// the ring's own x points.
template <Packing kPacking, template <Packing, bool, int> class Stages>
struct NarrowStages {
  static constexpr bool kFp8 = false;
  static constexpr int stage_blocks(int width) { return narrow_stage_blocks(kPacking, width); }
  static constexpr int x_boxes(int width) { return stage_blocks(width); }

  template <int kRows>
  __device__ __forceinline__ static uint32_t x_start(const Ring& ring) {
    return ring.x() - stage_blocks(kRows) * kRows * kRowBytes;
  }

  template <int kRows>
  __device__ __forceinline__ static void multiply(const MatmulParams& matmul, const Item& /*item*/, Ring& ring,
                                                  int /*warpgroup*/, Sums<kRows>& sums) {
    if (has_f16_scales<kPacking>(matmul.weights)) return multiply_stages<true, kRows>(matmul.weights, ring, sums);
    multiply_stages<false, kRows>(matmul.weights, ring, sums);
  }

 private:
  template <bool kF16Scales, int kRows>
  __device__ __forceinline__ static void multiply_stages(const PackedMatrix& weights, Ring& ring, Sums<kRows>& sums) {
    constexpr int kBlocks = stage_blocks(kRows);
    Stages<kPacking, kF16Scales, kRows> stages;
    int left = weights.blocks;
#pragma unroll 1
    for (; left >= kBlocks; left -= kBlocks, ring.advance()) {
      ring.await_full();
      stages.template multiply<kBlocks>(weights, ring.weights(), x_start<kRows>(ring), sums);
      ring.release(ring.free());
    }
    if (kBlocks > 1 && left > 0) {
      ring.await_full();
#pragma unroll 1
      for (int i = 0; i < left; ++i) {
        stages.template multiply<1>(weights, ring.weights() + i * weights.block_bytes,
                                    x_start<kRows>(ring) + i * kRows * kRowBytes, sums);
      }
      ring.release(ring.free());
      ring.advance();
    }
    stages.finish(sums);
  }
};

}  // namespace stretto::cuda
