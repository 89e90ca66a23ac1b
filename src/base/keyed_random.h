// Randomness as a function of position, not a stream, so that batching and drafting cannot change a draw.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/token.h"

#ifdef __CUDACC__
#define STRETTO_HOST_DEVICE __host__ __device__
#else
#define STRETTO_HOST_DEVICE
#endif

namespace stretto {

// SplitMix64's output function.
STRETTO_HOST_DEVICE constexpr uint64_t mix(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// The key of every draw for the token at `position`. `step` is 0 outside denoising.
constexpr uint64_t position_key(uint64_t seed, int position, int step) { return mix(mix(mix(seed) + position) + step); }

// Bounds on `gumbel`: a token whose score trails the best by more than their difference cannot be drawn.
inline constexpr float kMinGumbel = -2.82F;
inline constexpr float kMaxGumbel = 16.7F;

// A standard Gumbel draw. Adding it to every logit and taking the argmax samples the softmax.
STRETTO_HOST_DEVICE inline float gumbel(uint64_t key, Token token) {
  const float uniform = (static_cast<float>(mix(key + token) >> 41) + 0.5F) * 0x1p-23F;
  return -logf(-logf(uniform));
}

}  // namespace stretto
