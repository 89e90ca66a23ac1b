// The experts' kernel for every supported GPU: weights come by cp.async, and mma.sync multiplies.
#include "backend/cuda/experts/narrow.cuh"
#include "backend/cuda/experts/pipeline.cuh"

namespace stretto::cuda {
namespace {

template <Packing kPacking>
struct Sm80Block : NarrowStages<kPacking, MmaStages> {
  static constexpr bool kWgmma = false;
  static constexpr int kRowWarps = 1;
  static constexpr int kWeightArrivals = kWarpSize;

  static constexpr int width(int index) { return kSm80GroupRows[index]; }
  static constexpr int kWidths = std::size(kSm80GroupRows);

  __device__ static void publish_barriers() {}
  __device__ static void begin_copying() {}
  __device__ static void begin_multiplying() {}
  __device__ static void prefetch(const ExpertsParams&) {}

  __device__ __forceinline__ static void copy_weights(const Ring& ring, const std::byte* from, int bytes,
                                                      uint64_t /*policy*/) {
    constexpr int kWarpBytes = kWarpSize * 16;
    constexpr int kBatchBytes = 8 * kWarpBytes;
    static_assert(kScalePlaneBytes % kWarpBytes == 0);
    const int own = threadIdx.x % kWarpSize * 16;
    uint32_t to = ring.weights() + own;
    from += own;
#pragma unroll 1
    for (; bytes >= kBatchBytes; bytes -= kBatchBytes, to += kBatchBytes, from += kBatchBytes) {
#pragma unroll
      for (int at = 0; at < kBatchBytes; at += kWarpBytes) copy_piece(to + at, from + at);
    }
#pragma unroll 1
    for (int at = 0; at < bytes; at += kWarpBytes) copy_piece(to + at, from + at);
    arrive_after_copies(ring.full());
  }
};

template <class Block>
__global__ void __launch_bounds__(kExpertsThreads<Block>, 2)
    experts_kernel(const __grid_constant__ ExpertsParams params) {
  run_experts<Block>(params);
}

}  // namespace

ExpertsKernel sm80_experts_kernel(Packing packing) {
  return with_packing(packing, [&]<Packing kPacking>() {
    return ExpertsKernel{experts_kernel<Sm80Block<kPacking>>, kExpertsThreads<Sm80Block<kPacking>>};
  });
}

}  // namespace stretto::cuda
