// Hopper's matmul kernels for weights whose codes are integers.
#include "backend/cuda/matmul/bf16_sm90.cuh"

namespace stretto::cuda {

Sm90Kernel sm90_affine_kernel(Packing packing, int tile_rows) {
  switch (packing) {
    case Packing::kAffine4: return bf16_kernel<Packing::kAffine4>(tile_rows);
    case Packing::kAffine8: return bf16_kernel<Packing::kAffine8>(tile_rows);
    case Packing::kZeroPoint4: return bf16_kernel<Packing::kZeroPoint4>(tile_rows);
    default: return bf16_kernel<Packing::kAffine8By16>(tile_rows);
  }
}

}  // namespace stretto::cuda
