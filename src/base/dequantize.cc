#include "base/dequantize.h"

#include "base/error.h"
#include "base/floats.h"

namespace stretto {

void dequantize_row(const WeightView& weights, int64_t row, std::span<float> out) {
  STRETTO_CHECK(row >= 0 && row < weights.rows && std::ssize(out) == weights.cols);
  const std::byte* values = weights.values.row(row);
  const auto byte = [&](int col) { return load_unaligned<uint8_t>(values, col); };
  const auto nibble = [&](int col) -> uint8_t { return byte(col / 2) >> col % 2 * 4 & 15; };
  const auto of_group = [&](const ByteRows& plane, int col) {
    return load_float(weights.scale_type, plane.row(row), col / weights.group_size);
  };
  const auto scale = [&](int col) { return of_group(weights.scales, col); };
  const auto bias = [&](int col) { return of_group(weights.biases, col); };
  const auto fill = [&](auto element) {
    for (int col = 0; col < weights.cols; ++col) out[col] = element(col);
  };
  switch (weights.format) {
    case WeightFormat::kBf16: return fill([&](int col) { return load_float(FloatType::kBf16, values, col); });
    case WeightFormat::kF16: return fill([&](int col) { return load_float(FloatType::kF16, values, col); });
    case WeightFormat::kF32: return fill([&](int col) { return load_float(FloatType::kF32, values, col); });
    case WeightFormat::kAffine4: return fill([&](int col) { return scale(col) * nibble(col) + bias(col); });
    case WeightFormat::kAffine8: return fill([&](int col) { return scale(col) * byte(col) + bias(col); });
    case WeightFormat::kFp8: return fill([&](int col) { return from_e4m3(byte(col)) * scale(col); });
    case WeightFormat::kNvfp4:
      return fill([&](int col) { return from_e2m1(nibble(col)) * (scale(col) * weights.global_scale); });
  }
}

}  // namespace stretto
