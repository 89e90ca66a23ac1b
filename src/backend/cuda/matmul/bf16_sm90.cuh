// BF16 arithmetic in Hopper's matmul. Quantized weights are decoded in registers on their way to the tensor cores.
#pragma once

#include "backend/cuda/matmul/pipeline_sm90.cuh"

namespace stretto::cuda {

#if __CUDA_ARCH__ == 900

// wgmma reads BF16 weights where they lie.
template <int kRows>
__device__ __forceinline__ void multiply_in_place(Ring& ring, int blocks, int warpgroup, Sums<kRows>& sums) {
#pragma unroll 1
  for (; blocks > 0; --blocks, ring.advance()) {
    const uint32_t weights = ring.weights() + warpgroup * (kTileRows / 2) * kRowBytes;
    ring.await_full();
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      wgmma(sums, describe_operand(weights, step), describe_operand(ring.x(), step));
    }
    commit_wgmma();
    await_wgmma();
    ring.release(ring.free());
  }
}

// wgmma takes as long for 8 rows as for 32, which is longer than quantized weights take to arrive. mma.sync gives the
// same bits sooner.
template <Packing kPacking, bool kF16Scales>
__device__ __forceinline__ void multiply_decoded(const PackedMatrix& weights, Ring& ring, int blocks, Sums<8>& sums) {
  struct Block {
    Codes<kPacking> codes;
    uint32_t x[2][4];
  };
  const auto read = [&] {
    ring.await_full();
    Block block{Codes<kPacking>(weights, ring.weights())};
    const int lane = threadIdx.x % kWarpSize;
    for (int half = 0; half < 2; ++half)
      load_matrices(block.x[half], ring.x() + swizzled(lane % 8, 4 * half + lane / 8));
    ring.release(ring.free());
    ring.advance();
    return block;
  };
  GroupScale<kPacking> scale;
  bool starts_group = true;
  const auto multiply = [&](const Block& block) {
    if (starts_group) {
      scale.enter(block.codes);
      scale.template rescale<1>(sums);
    }
    starts_group = !starts_group;
    Operands operands;
    block.codes.template decode<kF16Scales>(operands);
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      mma(sums[0], operands[step], block.x[step / 2][step % 2 * 2], block.x[step / 2][step % 2 * 2 + 1]);
    }
  };
  Block current = read();
#pragma unroll 2
  while (--blocks > 0) {
    const Block next = read();
    multiply(current);
    current = next;
  }
  multiply(current);
  scale.template finish<1>(sums);
}

// Decodes each block into one of two sets of registers while the tensor cores read the other.
template <Packing kPacking, bool kF16Scales, int kRuns>
requires(kRuns > 1) __device__ __forceinline__
    void multiply_decoded(const PackedMatrix& weights, Ring& ring, int blocks, float (&sums)[kRuns][4]) {
  static_assert(kGroupBlocks == 2);
  GroupScale<kPacking> scale;
  const auto decode = [&](const Codes<kPacking>& codes, Operands& operands, bool starts_group) {
    if (starts_group) scale.enter(codes);
    codes.template decode<kF16Scales>(operands);
    pin(operands);
  };
  const unsigned thread = held_thread_index();
  Ring ahead = ring;
  const auto await_next = [&] {
    if (blocks <= 1) return;
    ahead.advance();
    ahead.await_full();
  };
  // The last block is decoded a second time, for nothing: that is faster than a branch.
  const auto multiply = [&](const Operands& operands, Operands& next, bool starts_group) {
    const Codes<kPacking> codes(weights, ahead.weights(), thread);
    if (scales_sums(kPacking) && starts_group) {
      pin(sums);
      scale.template rescale<kRuns>(sums);
      pin(sums);
    }
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) wgmma(sums, operands[step], describe_operand(ring.x(), step));
    commit_wgmma();
    decode(codes, next, !starts_group);
    const uint32_t used = ring.free();
    ring = ahead;
    --blocks;
    await_next();
    await_wgmma();
    ring.release(used);
    return blocks > 0;
  };
  Operands even;
  Operands odd;
  ring.await_full();
  decode(Codes<kPacking>(weights, ring.weights()), even, true);
  await_next();
#pragma unroll 1
  while (multiply(even, odd, true) && multiply(odd, even, false)) {
  }
  pin(sums);
  scale.template finish<kRuns>(sums);
  ring.advance();
}

#endif

template <Packing kPacking>
struct Bf16Arithmetic {
  static constexpr Kernels kKernels = Kernels::kSm90;
  static constexpr Packing kWeights = kPacking;
  static constexpr int kStageBlocks = 1;

#if __CUDA_ARCH__ == 900
  template <int kRows>
  __device__ __forceinline__ static void multiply(const MatmulParams& matmul, const Item& /*item*/, Ring& ring,
                                                  int blocks, int warpgroup, Sums<kRows>& sums) {
    pin(sums);
    if constexpr (kPacking == Packing::kBf16) {
      multiply_in_place<kRows>(ring, blocks, warpgroup, sums);
    } else if (has_f16_scales<kPacking>(matmul.weights)) {
      multiply_decoded<kPacking, true>(matmul.weights, ring, blocks, sums);
    } else {
      multiply_decoded<kPacking, false>(matmul.weights, ring, blocks, sums);
    }
    pin(sums);
  }

  template <int kRows>
  __device__ static void finish(const MatmulParams& /*matmul*/, const Item& /*item*/, Sums<kRows>& /*sums*/) {}
#endif
};

template <Packing kPacking>
Sm90Kernel bf16_kernel(int tile_rows) {
  return find_kernel<Bf16Arithmetic<kPacking>, kSm90TileRows>(tile_rows);
}

}  // namespace stretto::cuda
