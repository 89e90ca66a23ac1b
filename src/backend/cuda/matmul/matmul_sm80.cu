// The matmul for every supported GPU: all threads copy with cp.async and multiply with mma.sync.
#include "backend/cuda/matmul/tile.cuh"

namespace stretto::cuda {
namespace {

template <int kRows>
__device__ void copy_stage(const MatmulParams& matmul, const Item& item, int block, uint32_t stage) {
  const PackedMatrix& weights = matmul.weights;
  const std::byte* from = block_data(weights, item.tile, block);
  for (int offset = threadIdx.x * 16; offset < weights.block_bytes; offset += kTileThreads * 16) {
    copy_async(stage + offset, from + offset);
  }
  // Rows past the item's keep what was there: their sums are never stored.
  const uint32_t x_stage = stage + weight_stage_bytes(weights.block_bytes);
  const int chunk = threadIdx.x % 8;
  const int column = block * kBlockColumns + chunk * 8;
  const int bytes = 2 * max(0, min(8, weights.inputs - column));
  for (int row = threadIdx.x / 8; row < item.rows; row += kTileThreads / 8) {
    const uint16_t* x = row_of<uint16_t>(matmul.x, item.first_row + row);
    copy_async(x_stage + swizzled(row, chunk), bytes > 0 ? x + column : x, bytes);
  }
}

template <Packing kPacking>
__device__ void load_operands(const PackedMatrix& weights, uint32_t block, Operands& operands) {
  if constexpr (kPacking == Packing::kBf16) {
    const int row = threadIdx.x / kWarpSize * 16 + threadIdx.x % 16;
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      load_matrices(operands[step], block + swizzled(row, 2 * step + threadIdx.x % kWarpSize / 16));
    }
  } else if (is_affine(kPacking) && weights.f16_scales) {
    Codes<kPacking>(weights, block).template decode<true>(operands);
  } else {
    Codes<kPacking>(weights, block).template decode<false>(operands);
  }
}

template <Packing kPacking, int kRows>
__device__ void multiply_stage(const PackedMatrix& weights, uint32_t stage, Sums<kRows>& sums) {
  Operands operands;
  load_operands<kPacking>(weights, stage, operands);
  const uint32_t x_stage = stage + weight_stage_bytes(weights.block_bytes);
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int step = 0; step < kBlockSteps; ++step) {
#pragma unroll
    for (int j = 0; j < kRows / 8; j += 2) {
      uint32_t x[4];
      load_matrices(x, x_stage + 8 * j * kRowBytes + swizzled(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
      mma(sums[j], operands[step], x[0], x[1]);
      mma(sums[j + 1], operands[step], x[2], x[3]);
    }
  }
}

template <Packing kPacking, int kRows>
__global__ void __launch_bounds__(kTileThreads) matmul_kernel(const __grid_constant__ MatmulParams matmul) {
  extern __shared__ __align__(1024) std::byte shared[];
  constexpr int kStages = sm80_stages(kRows);
  begin_kernel();
  const PackedMatrix& weights = matmul.weights;
  const auto stage = [&](int block) {
    return shared_address(shared) + block % kStages * stage_bytes(weights.block_bytes, kRows);
  };
  const int items = count_items(matmul);
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const Item item = find_item<kRows>(matmul, index);
    const int end = split_start(weights, item.end_split);
    const auto fetch = [&](int block) {
      if (block < end) copy_stage<kRows>(matmul, item, block, stage(block));
      commit_copies();
    };
    int block = split_start(weights, item.first_split);
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) fetch(block + i);
    run_item<kRows>(matmul, item, [&](int blocks, Sums<kRows>& sums) {
#pragma unroll 1
      for (; blocks > 0; --blocks, ++block) {
        await_copies<kStages - 2>();
        __syncthreads();
        fetch(block + kStages - 1);
        multiply_stage<kPacking, kRows>(weights, stage(block), sums);
      }
    });
    __syncthreads();
  }
}

}  // namespace

MatmulKernel<MatmulParams> sm80_matmul_kernel(Packing packing, int tile_rows) {
  return with_packing(packing, [&]<Packing kPacking>() -> MatmulKernel<MatmulParams> {
    switch (tile_rows) {
      case 16: return {matmul_kernel<kPacking, 16>, kTileThreads};
      case 32: return {matmul_kernel<kPacking, 32>, kTileThreads};
      default: return {matmul_kernel<kPacking, 128>, kTileThreads};
    }
  });
}

}  // namespace stretto::cuda
