// Hopper's matmul kernels for weights whose codes are floating-point numbers.
#include "backend/cuda/matmul/bf16_sm90.cuh"

namespace stretto::cuda {

Sm90Kernel sm90_float_kernel(Packing packing, int tile_rows) {
  switch (packing) {
    case Packing::kFp8: return bf16_kernel<Packing::kFp8>(tile_rows);
    case Packing::kBlockFp8: return bf16_kernel<Packing::kBlockFp8>(tile_rows);
    case Packing::kNvfp4: return bf16_kernel<Packing::kNvfp4>(tile_rows);
    default: return bf16_kernel<Packing::kBf16>(tile_rows);
  }
}

}  // namespace stretto::cuda
