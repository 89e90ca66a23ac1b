// A matrix in host memory, in a layout that checkpoints are published in. Checkpoints make these; back ends read them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace stretto {

enum class FloatType : uint8_t { kBf16, kF16, kF32, kE4m3 };

enum class WeightFormat : uint8_t {
  kBf16,
  kF16,
  kF32,
  kAffine4,  // w = scale * code + bias per group; codes packed from the low bits (MLX).
  kAffine8,  // The same with a byte per code. Codes of 3, 5 and 6 bits are widened to one of these two.
  kFp8,      // w = E4M3 code * scale per group: a whole row, or 128 columns, of which a row's last may be fewer.
  kNvfp4,    // w = E2M1 code (low nibble first) * E4M3 scale per group of 16 * global_scale.
};

// Rows of bytes at any alignment. `stride` may be less than a row's length: random weights overlap their rows, so that
// a full-size model needs a few megabytes of source.
struct ByteRows {
  const std::byte* data = nullptr;
  size_t stride = 0;

  const std::byte* row(int64_t index) const { return data + index * stride; }
};

struct WeightView {
  WeightFormat format = WeightFormat::kBf16;
  int rows = 0;  // Outputs.
  int cols = 0;  // Inputs.
  ByteRows values;

  // Quantized formats only. `scales` and `biases` are [rows, ceil(cols / group_size)] of `scale_type`.
  int group_size = 0;
  FloatType scale_type = FloatType::kBf16;
  ByteRows scales;
  ByteRows biases;
  float global_scale = 1;

  // Keeps the bytes alive. A back end that multiplies them in place holds on to it.
  std::shared_ptr<const void> owner;

  WeightView row_range(int first, int count) const {
    WeightView part = *this;
    part.rows = count;
    for (ByteRows* plane : {&part.values, &part.scales, &part.biases}) plane->data = plane->row(first);
    return part;
  }
};

}  // namespace stretto
