// Reductions and selection by a whole block. Every thread makes each call, and all get the same result.
#pragma once

#include <cstdint>

#include "backend/cuda/sampling/rows.cuh"

namespace stretto::cuda {

inline constexpr int kRowWarps = 16;
inline constexpr int kRowThreads = kRowWarps * kWarpSize;

// T{} must be neutral for `across_warp`.
template <class T>
__device__ __forceinline__ T across_block(T value, T (*across_warp)(T)) {
  __shared__ T of_warps[kRowWarps];
  const int lane = threadIdx.x % kWarpSize;
  value = across_warp(value);
  __syncthreads();
  if (lane == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return across_warp(lane < kRowWarps ? of_warps[lane] : T{});
}

__device__ __forceinline__ float block_sum(float value) { return across_block(value, warp_sum); }
__device__ __forceinline__ uint64_t block_mass(uint64_t mass) { return across_block(mass, warp_mass); }
__device__ __forceinline__ uint64_t block_best(uint64_t rank) { return across_block(rank, warp_best); }

inline constexpr int kDigitBits = 8;
inline constexpr int kDigits = 1 << kDigitBits;

struct Digit {
  int digit;  // -1 if there are too few.
  int above;
  int count;
};

// The digit that the `count`-th largest falls on.
__device__ inline Digit find_digit(const int* histogram, int count) {
  constexpr int kLaneDigits = kDigits / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int top = kDigits - 1 - lane * kLaneDigits;
  int own = 0;
  for (int i = 0; i < kLaneDigits; ++i) own += histogram[top - i];
  int through = own;
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int before = __shfl_up_sync(kAllLanes, through, step);
    if (lane >= step) through += before;
  }
  const int owner = __ffs(__ballot_sync(kAllLanes, through >= count)) - 1;
  if (owner < 0) return {-1, 0, 0};
  Digit found{__shfl_sync(kAllLanes, top, owner), __shfl_sync(kAllLanes, through - own, owner), 0};
  while (found.above + (found.count = histogram[found.digit]) < count) {
    found.above += found.count;
    --found.digit;
  }
  return found;
}

// Radix selection. `visit(floor, take)` has the block call `take` once with each rank that is at least `floor`.
// Returns a floor that exactly `count` of the ranks reach, or all of those that reach `floor` if they are fewer.
template <class Visit>
__device__ __forceinline__ uint64_t select_floor(int count, uint64_t floor, Visit visit) {
  __shared__ int histogram[kDigits];
  uint64_t prefix = 0;
#pragma unroll 1
  for (int shift = 64 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    __syncthreads();
    if (threadIdx.x < kDigits) histogram[threadIdx.x] = 0;
    __syncthreads();
    visit(floor, [&](uint64_t rank) {
      const uint64_t digit = (rank - prefix) >> shift;
      if (digit < kDigits) atomicAdd(&histogram[digit], 1);
    });
    __syncthreads();
    const Digit found = find_digit(histogram, count);
    if (found.digit < 0) break;
    prefix |= static_cast<uint64_t>(found.digit) << shift;
    floor = max(floor, prefix);
    count -= found.above;
    if (count == found.count) break;
  }
  return floor;
}

// The same for the ranks of value(0) to value(size - 1).
template <class Value>
__device__ __forceinline__ uint64_t select_floor_of(int count, int size, Value value) {
  return select_floor(count, 0, [&](uint64_t floor, auto take) {
    for (int i = threadIdx.x; i < size; i += kRowThreads) {
      if (const uint64_t own = rank(value(i), i); own >= floor) take(own);
    }
  });
}

}  // namespace stretto::cuda
