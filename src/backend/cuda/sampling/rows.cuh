// How kernels read a row of a ScoringTile. Whatever two kernels both compute is defined here, so that they agree.
#pragma once

#include <cstdint>
#include <numbers>

#include "backend/cuda/runtime/ptx.cuh"
#include "backend/cuda/sampling/tile.h"
#include "base/keyed_random.h"

namespace stretto::cuda {

inline constexpr int kLaneTokens = kGroupTokens / kWarpSize;
inline constexpr float kImpossible = -INFINITY;

// A token that trails the best by this much, after the temperature, has no mass.
inline constexpr float kMasslessGap = 28;

// An integer that compares as `value` does. Adding 0 makes one zero of the two.
__device__ __forceinline__ uint32_t ordered(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000);
}

__device__ __forceinline__ float from_ordered(uint32_t bits) {
  return __uint_as_float(bits >> 31 != 0 ? bits ^ 0x80000000 : ~bits);
}

// Larger for a larger value, and then for a lower index. Never 0.
__device__ __forceinline__ uint64_t rank(uint32_t value, int index) {
  return static_cast<uint64_t>(value) << 32 | static_cast<uint32_t>(~index);
}
__device__ __forceinline__ uint32_t ranked_value(uint64_t rank) { return rank >> 32; }
__device__ __forceinline__ int ranked_index(uint64_t rank) { return static_cast<int>(~rank); }

__device__ __forceinline__ uint64_t warp_best(uint64_t rank) {
  const uint32_t value = __reduce_max_sync(kAllLanes, ranked_value(rank));
  const uint32_t rest = ranked_value(rank) == value ? static_cast<uint32_t>(rank) : 0;
  return static_cast<uint64_t>(value) << 32 | __reduce_max_sync(kAllLanes, rest);
}

__device__ __forceinline__ uint64_t warp_mass(uint64_t mass) {
  for (int step = kWarpSize / 2; step > 0; step /= 2) mass += __shfl_xor_sync(kAllLanes, mass, step);
  return mass;
}

// exp((value - largest) * sharpness), and its logarithm. An impossible token has the weight 0 and a finite logarithm.
struct Weight {
  __device__ Weight(float value, float largest, float sharpness)
      : log2(fmaxf((value - largest) * (sharpness * std::numbers::log2e_v<float>), -200)), value(exp2_fast(log2)) {}

  __device__ float surprise() const { return -std::numbers::ln2_v<float> * log2 * value; }
  __device__ uint64_t mass() const { return __float2ull_rz(value * 0x1p40F); }

  float log2;
  float value;
};

// A lane's share of a group: the tokens from `first` on.
struct LaneValues {
  int first;
  float values[kLaneTokens];

  __device__ float largest() const { return fmaxf(fmaxf(values[0], values[1]), fmaxf(values[2], values[3])); }
};

class RowReader {
 public:
  __device__ RowReader(const ScoringTile& tile, int row)
      : request(tile.requests[row]),
        logits_(tile.logits + static_cast<int64_t>(row) * tile.groups * kGroupTokens),
        token_ids_(tile.token_ids),
        tokens_(tile.tokens),
        soft_cap_(tile.soft_cap),
        cap_exponent_(2 * std::numbers::log2e_v<float> / tile.soft_cap) {}

  __device__ Token token_id(int index) const { return token_ids_ == nullptr ? index : token_ids_[index]; }
  __device__ float logit(int index) const { return capped(logits_[index]); }

  // `fetch` and `logits` are apart so that several groups can be on their way at once.
  __device__ float4 fetch(int group) const {
    const int first = first_token(group);
    return first < tokens_ ? *reinterpret_cast<const float4*>(logits_ + first) : float4{};
  }

  __device__ LaneValues logits(int group, float4 fetched) const {
    LaneValues z{first_token(group), {fetched.x, fetched.y, fetched.z, fetched.w}};
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) z.values[i] = capped(z.first + i < tokens_ ? z.values[i] : kImpossible);
    return z;
  }

  __device__ LaneValues logits(int group) const { return logits(group, fetch(group)); }

  __device__ LaneValues candidates(LaneValues z) const {
    if (!request.constrained() || z.first >= tokens_) return z;
    if (request.adjustments != nullptr) {
      const int32_t* starts = request.adjustment_starts + z.first / kGroupTokens;
#pragma unroll 1
      for (int at = starts[0]; at < starts[1]; ++at) adjust(z, request.adjustments[at]);
    }
    const uint32_t allowed = request.allowed == nullptr ? ~0U : request.allowed[z.first / 32] >> z.first % 32;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      if ((allowed >> i & 1) == 0 || z.first + i == request.excluded) z.values[i] = kImpossible;
    }
    return z;
  }

  // Of a candidate's score with its noise. `best` keeps the sum small at any temperature.
  __device__ uint64_t noisy_rank(int index, float candidate, float best) const {
    const float noise = request.noise_weight * gumbel(request.key, token_id(index));
    return rank(ordered(fmaf(candidate - best, request.sharpness, noise)), index);
  }

  const RowRequest request;

 private:
  __device__ static int first_token(int group) { return group * kGroupTokens + threadIdx.x % kWarpSize * kLaneTokens; }

  // NaN counts as impossible, and what a shortlist made impossible stays so.
  __device__ float capped(float logit) const {
    const float value =
        soft_cap_ > 0 ? soft_cap_ - 2 * soft_cap_ * inverse_fast(exp2_fast(logit * cap_exponent_) + 1) : logit;
    return logit > kImpossible ? value : kImpossible;
  }

  __device__ static void adjust(LaneValues& z, const Adjustment& adjustment) {
    const unsigned at = adjustment.token - z.first;
    if (at >= kLaneTokens) return;
    float value = (at < 2 ? z.values[0] : z.values[2]);
    if (at % 2 == 1) value = at < 2 ? z.values[1] : z.values[3];
    value += adjustment.bias;
    value = (value > 0 ? value / adjustment.repetition : value * adjustment.repetition) - adjustment.penalty;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) z.values[i] = i == at ? fmaxf(value, kImpossible) : z.values[i];
  }

  const float* logits_;
  const Token* token_ids_;
  int tokens_;
  float soft_cap_;
  float cap_exponent_;
};

// Kernels that give each slice to a warp have blocks of this many, and the row as blockIdx.y.
inline constexpr int kSliceWarps = 4;

__device__ __forceinline__ int slice_of_warp() { return blockIdx.x * kSliceWarps + threadIdx.x / kWarpSize; }

}  // namespace stretto::cuda
