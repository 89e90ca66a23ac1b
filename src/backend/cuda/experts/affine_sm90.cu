// Hopper's kernels for experts whose codes are integers.
#include "backend/cuda/experts/block_sm90.cuh"

namespace stretto::cuda {

ExpertsKernel sm90_affine_experts_kernel(Packing packing, bool wide) {
  switch (packing) {
    case Packing::kAffine8: return bf16_experts_kernel<Packing::kAffine8>(wide);
    case Packing::kZeroPoint4: return bf16_experts_kernel<Packing::kZeroPoint4>(wide);
    case Packing::kAffine8By16: return bf16_experts_kernel<Packing::kAffine8By16>(wide);
    default: return bf16_experts_kernel<Packing::kAffine4>(wide);
  }
}

}  // namespace stretto::cuda
