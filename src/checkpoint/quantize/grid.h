// The levels that a group of weights is rounded to, and the search for them.
#pragma once

#include <algorithm>
#include <span>

#include "base/floats.h"

namespace stretto {

inline constexpr int kAffineGroupSize = 64;
inline constexpr float kLeastScale = 0x1p-100F;  // Keeps a scale's inverse finite.

// Four floats, which is one register on every processor that we build for.
using Lanes = float __attribute__((vector_size(16)));
inline constexpr int kLanes = sizeof(Lanes) / sizeof(float);

inline Lanes load_lanes(const float* values) {
  return load_unaligned<Lanes>(reinterpret_cast<const std::byte*>(values));
}

struct ValueRange {
  float low;
  float high;
};

// The number of values is a multiple of kLanes.
ValueRange range_of(std::span<const float> values);

// The levels of a group: bias + scale * code, with codes from 0 to `top`. Both numbers are exact in BF16, so that codes
// are chosen for the levels that will really be stored.
struct Grid {
  static Grid rounded(float scale, float bias, float top) {
    return {from_bf16(to_bf16(std::max(scale, kLeastScale))), from_bf16(to_bf16(bias)), top};
  }

  Lanes position(const float* values) const { return (load_lanes(values) - bias) * (1 / scale); }

  // For one float or for Lanes.
  template <class T>
  T nearest_code(T position) const {
    constexpr float kRounder = 0x1p23F;  // A sum with it has no bits left for a fraction.
    const T tops = T{} + top;
    position = position > T{} ? position : T{};
    return ((position < tops ? position : tops) + kRounder) - kRounder;
  }

  float scale;
  float bias;
  float top;
};

// A grid for kAffineGroupSize weights, whose squared error is never above that of the grid that spans them.
Grid choose_grid(const float* group, float top);

// The same with each squared error multiplied by an importance. The importances' mean must be 1.
Grid choose_grid(const float* group, const float* importance, float top);

}  // namespace stretto
