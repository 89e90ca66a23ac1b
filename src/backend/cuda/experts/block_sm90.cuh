// The experts' kernel for sm_90a: weights come in bulk copies, and wgmma multiplies.
#pragma once

#include <type_traits>

#include "backend/cuda/experts/narrow.cuh"
#include "backend/cuda/experts/pipeline.cuh"
#include "backend/cuda/matmul/bf16_sm90.cuh"
#include "backend/cuda/matmul/fp8_sm90.cuh"

namespace stretto::cuda {

// Multiplies kBlocks quantized blocks with wgmma, and decodes each while the tensor cores have the one before. The SM's
// other warps fill the wait for the last.
template <Packing kPacking, bool kF16Scales, int kRows>
class WgmmaStages {
#if __CUDA_ARCH__ == 900
 public:
  template <int kBlocks>
  __device__ __forceinline__ void multiply(const PackedMatrix& weights, uint32_t first, uint32_t x, Sums<kRows>& sums) {
    static_assert(kBlocks <= kGroupBlocks);
    const Codes<kPacking> codes[] = {{weights, first}, {weights, first + (kBlocks - 1) * weights.block_bytes}};
    if (kBlocks == kGroupBlocks || starts_group_) {
      scale_.enter(codes[0]);
      scale_.template rescale<kRows / 8>(sums);
    }
    starts_group_ = kBlocks == kGroupBlocks || !starts_group_;
    Operands operands[kBlocks];
    pin(sums);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      codes[i].template decode<kF16Scales>(operands[i]);
      pin(operands[i]);
      begin_wgmma();
#pragma unroll
      for (int step = 0; step < kBlockSteps; ++step) {
        wgmma(sums, operands[i][step], describe_operand(x, 0) + describe_offset(i * kRows * kRowBytes, step));
      }
      commit_wgmma();
    }
    await_wgmma();
    pin(sums);
  }

  __device__ __forceinline__ void finish(Sums<kRows>& sums) const { scale_.template finish<kRows / 8>(sums); }

 private:
  __device__ static uint64_t describe_offset(int bytes, int step) {
    return describe_operand(bytes, step) - describe_operand(0, 0);
  }

  GroupScale<kPacking> scale_;
  bool starts_group_ = true;
#endif
};

// wgmma takes as long for 8 rows as for 32. mma.sync gives the same bits sooner.
template <Packing kPacking, bool kF16Scales, int kRows>
using Sm90Stages =
    std::conditional_t<kRows == 8, MmaStages<kPacking, kF16Scales, kRows>, WgmmaStages<kPacking, kF16Scales, kRows>>;

// The part of a Block (pipeline.cuh) that lays out and multiplies stages as the plain matmul does.
template <class Arithmetic>
struct PlainStages {
  static constexpr bool kFp8 = std::is_same_v<Arithmetic, Fp8Arithmetic>;
  static constexpr int stage_blocks(int /*width*/) { return Arithmetic::kStageBlocks; }
  static constexpr int x_boxes(int /*width*/) { return 1; }

  template <int kRows>
  __device__ __forceinline__ static uint32_t x_start(const Ring& ring) {
    return ring.x();
  }

  template <int kRows>
  __device__ __forceinline__ static void multiply(const MatmulParams& matmul, const Item& item, Ring& ring,
                                                  int warpgroup, Sums<kRows>& sums) {
    Arithmetic::template multiply<kRows>(matmul, item, ring, matmul.weights.blocks, warpgroup, sums);
    Arithmetic::template finish<kRows>(matmul, item, sums);
  }
};

// Wide groups need the registers of the copying warps, which only a whole warpgroup can give up.
template <class Stages, bool kWide>
struct Sm90Block : Stages {
  static constexpr bool kWgmma = true;
  static constexpr int kRowWarps = kWide ? 3 : 1;
  static constexpr int kWeightArrivals = 1;
  static constexpr int kResident = kWide ? 1 : 2;

  static constexpr int width(int index) { return kWide ? kWideGroupRows[index] : kNarrowGroupRows[index]; }
  static constexpr int kWidths = kWide ? std::size(kWideGroupRows) : std::size(kNarrowGroupRows);

#if __CUDA_ARCH__ == 900
  __device__ __forceinline__ static void publish_barriers() { publish_shared(); }

  __device__ __forceinline__ static void begin_copying() {
    if constexpr (kWide) shrink_registers<56>();
  }

  __device__ __forceinline__ static void begin_multiplying() {
    if constexpr (kWide) grow_registers<224>();
  }

  __device__ __forceinline__ static void prefetch(const ExpertsParams& params) {
    const PackedMatrix& up = params.matmuls[kSharedUp].weights;
    for (int i = blockIdx.x + threadIdx.x % kWarpSize * gridDim.x; i < params.prefetched_blocks;
         i += kWarpSize * gridDim.x) {
      const int later = i - up.tiles * up.blocks;
      const PackedMatrix& weights = params.matmuls[later < 0 ? kSharedUp : kSharedDown].weights;
      prefetch_bulk(block_data(weights, 0, later < 0 ? i : later), weights.block_bytes);
    }
  }

  __device__ __forceinline__ static void copy_weights(const Ring& ring, const std::byte* from, int bytes,
                                                      uint64_t policy) {
    if (elect_lane()) {
      arrive_expecting(ring.full(), bytes);
      copy_bulk(ring.weights(), from, bytes, ring.full(), policy);
    }
    __syncwarp();
  }
#endif
};

template <class Block>
__global__ void __launch_bounds__(kExpertsThreads<Block>, Block::kResident)
    experts_kernel(const __grid_constant__ ExpertsParams params) {
#if __CUDA_ARCH__ == 900
  run_experts<Block>(params);
#endif
}

template <class Narrow, class Wide>
ExpertsKernel find_experts_kernel(bool wide) {
  if (wide) return {experts_kernel<Sm90Block<Wide, true>>, kExpertsThreads<Sm90Block<Wide, true>>};
  return {experts_kernel<Sm90Block<Narrow, false>>, kExpertsThreads<Sm90Block<Narrow, false>>};
}

template <Packing kPacking>
ExpertsKernel bf16_experts_kernel(bool wide) {
  using Plain = PlainStages<Bf16Arithmetic<kPacking>>;
  using Narrow = std::conditional_t<kPacking == Packing::kBf16, Plain, NarrowStages<kPacking, Sm90Stages>>;
  return find_experts_kernel<Narrow, Plain>(wide);
}

}  // namespace stretto::cuda
