// What Hopper's two attention kernels share: the layout of shared memory, and the two matmuls with wgmma.
#pragma once

#include "backend/cuda/attention/kv_stream.cuh"

#if __CUDA_ARCH__ == 900
#include "backend/cuda/runtime/ptx_sm90.cuh"
#endif

namespace stretto::cuda {

// Queries, keys and values lie in panels of 64 rows and 64 dimensions, with the 128-byte swizzle.
inline constexpr int kPanelSize = 64;
inline constexpr int kPanelRowBytes = kPanelSize * 2;
inline constexpr int kPanelBytes = kPanelSize * kPanelRowBytes;

template <int kTiling, bool kFp8>
struct PanelLayout : TileShape<kTiling, kFp8> {
  static_assert(TileShape<kTiling, kFp8>::kStepKeys == kPanelSize);
  static constexpr int kCopyThreads = kWarpgroupThreads;

  static constexpr int offset(int /*size*/, unsigned row, unsigned piece) {
    return piece / 8 * kPanelBytes + row * kPanelRowBytes + (piece ^ row) % 8 * 16;
  }
  static constexpr int bytes(int size) { return size / kPanelSize * kPanelBytes; }
};

#if __CUDA_ARCH__ == 900

// Starts logits = queries . keys^T over kDimensions.
template <int kDimensions, class L>
__device__ __forceinline__ void start_logits(QueryWarp<L>& warp, uint32_t queries, uint32_t keys) {
  pin(warp.logits);
  begin_wgmma();
  wgmma<false>(warp.logits, describe_operand(queries, 0), describe_operand(keys, 0));
#pragma unroll
  for (int i = 1; i < kDimensions / 16; ++i) {
    const int offset = (i / 4 * kPanelBytes + i % 4 * 32) >> 4;
    wgmma(warp.logits, describe_operand(queries, 0) + offset, describe_operand(keys, 0) + offset);
  }
  commit_wgmma();
}

// Starts chunk_sums += weights . values over the warp's slice, 16 keys and up to two panels to an instruction.
template <class L>
__device__ __forceinline__ void start_sums(QueryWarp<L>& warp, uint32_t values) {
  auto& sums = warp.chunk_sums;
  pin(sums);
  begin_wgmma();
#pragma unroll
  for (int i = 0; i < L::kStepKeys / 16; ++i) {
    const uint32_t(&weights)[4] = warp.weights[i];
    // clang-format off
    if constexpr (L::kSliceSize == kPanelSize) {
      asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" STRETTO_NAMES_64 "}, "
                   "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                   : STRETTO_SUMS_64(0)
                   : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]),
                     "l"(describe_transposed(values, i)));
    } else {
#pragma unroll
      for (int panel = 0; panel < L::kSliceSize / kPanelSize; panel += 2) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" STRETTO_NAMES_128 "}, "
                     "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                     : STRETTO_SUMS_128(panel * kPanelSize / 8)
                     : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]),
                       "l"(describe_transposed(values + panel * kPanelBytes, i)));
      }
    }
    // clang-format on
  }
  commit_wgmma();
}

#endif

}  // namespace stretto::cuda
