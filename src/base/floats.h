// The small floating-point types of checkpoints, one value at a time.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "base/weight_view.h"

namespace stretto {

static_assert(std::endian::native == std::endian::little, "checkpoints are read in place");

inline constexpr float kMaxE4m3 = 448;

// Element `index` of an array at any alignment.
template <class T>
T load_unaligned(const std::byte* array, size_t index = 0) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// To the nearest, ties to even.
inline uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline float from_f16(uint16_t bits) {
  const uint32_t shifted = (bits & 0x7FFFU) << 13;
  const float magnitude =
      (bits & 0x7C00) == 0x7C00 ? std::bit_cast<float>(shifted | 0x7F800000) : std::bit_cast<float>(shifted) * 0x1p112F;
  return bits & 0x8000 ? -magnitude : magnitude;
}

// The nearest magnitude with kMantissaBits and the exponent bias kBias, ties to even; `value` must be in range.
template <int kMantissaBits, int kBias>
uint32_t narrow_magnitude(float value) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr auto kLeastNormal = std::bit_cast<float>((128 - kBias) << 23);
  // Adding this number, whose last bit is worth one subnormal step, rounds to a whole number of steps.
  constexpr float kRounder = kLeastNormal * (1 << kDropped);
  const uint32_t subnormal = std::bit_cast<uint32_t>(value + kRounder) - std::bit_cast<uint32_t>(kRounder);
  const uint32_t bits = std::bit_cast<uint32_t>(value) - ((127 - kBias) << 23);
  const uint32_t normal = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  return value < kLeastNormal ? subnormal : normal;
}

// These two saturate.
inline uint16_t to_f16(float value) {
  return std::signbit(value) << 15 | narrow_magnitude<10, 15>(std::min(65504.0F, std::fabs(value)));
}

inline uint8_t to_e4m3(float value) {
  return std::signbit(value) << 7 | narrow_magnitude<3, 7>(std::min(kMaxE4m3, std::fabs(value)));
}

inline float from_e4m3(uint8_t bits) {
  if ((bits & 0x7F) == 0x7F) return std::numeric_limits<float>::quiet_NaN();
  const float magnitude = bits & 0x78 ? std::bit_cast<float>(((bits & 0x7FU) << 20) + (120U << 23))
                                      : static_cast<float>(bits & 7) * 0x1p-9F;
  return bits & 0x80 ? -magnitude : magnitude;
}

inline float from_e2m1(uint8_t bits) {
  constexpr std::array<float, 8> kMagnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return bits & 8 ? -kMagnitudes[bits & 7] : kMagnitudes[bits & 7];
}

constexpr size_t float_bytes(FloatType type) { return type == FloatType::kF32 ? 4 : type == FloatType::kE4m3 ? 1 : 2; }

inline float load_float(FloatType type, const std::byte* array, size_t index) {
  switch (type) {
    case FloatType::kBf16: return from_bf16(load_unaligned<uint16_t>(array, index));
    case FloatType::kF16: return from_f16(load_unaligned<uint16_t>(array, index));
    case FloatType::kE4m3: return from_e4m3(load_unaligned<uint8_t>(array, index));
    case FloatType::kF32: break;
  }
  return load_unaligned<float>(array, index);
}

}  // namespace stretto
