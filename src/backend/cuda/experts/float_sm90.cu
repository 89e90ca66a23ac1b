// Hopper's kernels for experts whose codes are floating-point numbers.
#include "backend/cuda/experts/block_sm90.cuh"

namespace stretto::cuda {

ExpertsKernel sm90_float_experts_kernel(Packing packing, bool wide) {
  switch (packing) {
    case Packing::kFp8: return bf16_experts_kernel<Packing::kFp8>(wide);
    case Packing::kBlockFp8: return bf16_experts_kernel<Packing::kBlockFp8>(wide);
    case Packing::kNvfp4: return bf16_experts_kernel<Packing::kNvfp4>(wide);
    default: return bf16_experts_kernel<Packing::kBf16>(wide);
  }
}

ExpertsKernel sm90_fp8_experts_kernel(bool wide) {
  return find_experts_kernel<PlainStages<Fp8Arithmetic>, PlainStages<Fp8Arithmetic>>(wide);
}

}  // namespace stretto::cuda
