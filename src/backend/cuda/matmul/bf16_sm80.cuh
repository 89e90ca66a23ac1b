// BF16 arithmetic with mma.sync, on one block of weights in shared memory.
#pragma once

#include "backend/cuda/matmul/tile.cuh"

namespace stretto::cuda {

// In a wide tile, reading all of x for only 16 weight rows would leave each warp waiting for shared memory. So two
// neighbouring warps each take half of the rows of x with the weight rows of both, and trade sums at a split's end.
constexpr bool pairs_warps(int tile_rows) { return is_wide(tile_rows); }

__device__ __forceinline__ bool is_second_of_pair(unsigned thread = threadIdx.x) { return thread / kWarpSize % 2 == 1; }

// Leaves each warp of a pair with its own weight rows' sums for all rows. `room` is a stage's rows of x, which hold
// half of what is traded.
template <int kRows>
__device__ __forceinline__ void trade_sums(uint32_t room, Sums<kRows>& sums) {
  constexpr int kHalf = kRows / 16;
  static_assert(kHalf % 2 == 0);
#pragma unroll
  for (int first = kHalf; first < 2 * kHalf; first += kHalf / 2) {
    sync_tile_threads();
#pragma unroll
    for (int j = 0; j < kHalf / 2; ++j) store_shared(room + (j * kTileThreads + threadIdx.x) * 16, sums[first + j]);
    sync_tile_threads();
#pragma unroll
    for (int j = 0; j < kHalf / 2; ++j) {
      load_shared(room + (j * kTileThreads + (threadIdx.x ^ kWarpSize)) * 16, sums[first + j]);
    }
  }
  for_each_sum<kRows / 2>([&](int j, int i) {
    const float own = sums[j][i];
    const float traded = sums[kHalf + j][i];
    sums[j][i] = is_second_of_pair() ? traded : own;
    sums[kHalf + j][i] = is_second_of_pair() ? own : traded;
  });
}

// Adds the products of one split's blocks to the sums. With paired warps, the first half of them is for this warp's
// weight rows and the second for its neighbour's, until `finish`.
template <Packing kPacking, bool kF16Scales, int kRows>
class BlockMultiplier {
 public:
  __device__ __forceinline__ void multiply(const PackedMatrix& weights, uint32_t block, uint32_t x, Sums<kRows>& sums) {
    Operands operands[kWarps];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const Codes<kPacking> codes(weights, block, thread_ ^ warp * kWarpSize);
      codes.template decode<kF16Scales>(operands[warp]);
      if (!starts_group_) continue;
      scales_[warp].enter(codes);
      scales_[warp].template rescale<kRuns>(sums + warp * kRuns);
    }
    static_assert(kGroupBlocks == 2);
    starts_group_ = !starts_group_;
    if (pairs_warps(kRows) && is_second_of_pair(thread_)) x += kRows / 2 * kRowBytes;
    const int lane = thread_ % kWarpSize;
#pragma unroll
    for (int first = 0; first < kBlockSteps; first += 2) {
      uint32_t rows[kRuns][4];
#pragma unroll
      for (int j = 0; j < kRuns; ++j) {
        load_matrices(rows[j], x + 8 * j * kRowBytes + swizzled(lane % 8, 2 * first + lane / 8));
      }
#pragma unroll
      for (int step = 0; step < 2; ++step) {
#pragma unroll
        for (int j = 0; j < kRows / 8; ++j) {
          mma(sums[j], operands[j / kRuns][first + step], rows[j % kRuns][2 * step], rows[j % kRuns][2 * step + 1]);
        }
      }
    }
  }

  // `room` is as for `trade_sums`.
  __device__ __forceinline__ void finish(uint32_t room, Sums<kRows>& sums) const {
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) scales_[warp].template finish<kRuns>(sums + warp * kRuns);
    if constexpr (pairs_warps(kRows)) trade_sums<kRows>(room, sums);
  }

 private:
  static constexpr int kWarps = pairs_warps(kRows) ? 2 : 1;
  static constexpr int kRuns = kRows / 8 / kWarps;

  GroupScale<kPacking> scales_[kWarps];
  bool starts_group_ = true;
  unsigned thread_ = held_thread_index();
};

}  // namespace stretto::cuda
