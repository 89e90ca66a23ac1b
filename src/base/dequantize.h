// What each weight format means, written plainly.
#pragma once

#include <cstdint>
#include <span>

#include "base/weight_view.h"

namespace stretto {

// Bits per element of `values`.
constexpr int value_bits(WeightFormat format) {
  switch (format) {
    case WeightFormat::kF32: return 32;
    case WeightFormat::kAffine8:
    case WeightFormat::kFp8: return 8;
    case WeightFormat::kAffine4:
    case WeightFormat::kNvfp4: return 4;
    case WeightFormat::kBf16:
    case WeightFormat::kF16: break;
  }
  return 16;
}

constexpr bool is_quantized(WeightFormat format) { return value_bits(format) <= 8; }

// `out` has one element per column.
void dequantize_row(const WeightView& weights, int64_t row, std::span<float> out);

}  // namespace stretto
