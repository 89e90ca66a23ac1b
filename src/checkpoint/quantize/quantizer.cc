#include "checkpoint/quantize/quantizer.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/dequantize.h"
#include "base/error.h"
#include "base/floats.h"
#include "checkpoint/names.h"
#include "checkpoint/planes.h"

namespace stretto {
namespace {

constexpr int kFp8ColumnMultiple = 16;  // What other engines' FP8 kernels need.
constexpr float kLargestWeight = 0x1p100F;

void quantize_affine_row(std::span<const float> row, int bits, uint8_t* codes, uint16_t* scales, uint16_t* biases) {
  for (size_t first = 0; first < row.size(); first += kAffineGroupSize) {
    const Grid grid = choose_grid(&row[first], static_cast<float>((1 << bits) - 1));
    *scales++ = to_bf16(grid.scale);
    *biases++ = to_bf16(grid.bias);
    std::array<float, kAffineGroupSize> chosen;
    for (int i = 0; i < kAffineGroupSize; i += kLanes) {
      const Lanes code = grid.nearest_code(grid.position(&row[first + i]));
      std::memcpy(&chosen[i], &code, sizeof(code));
    }
    if (bits == 8) {
      for (const float code : chosen) *codes++ = static_cast<uint8_t>(code);
    } else {
      for (int i = 0; i < kAffineGroupSize; i += 2) *codes++ = static_cast<uint8_t>(chosen[i] + 16 * chosen[i + 1]);
    }
  }
}

// A float's error is relative, so the scale matters only in that nothing should be clipped or flushed to zero.
void quantize_fp8_row(std::span<const float> row, uint8_t* codes, uint16_t* scale) {
  const ValueRange range = range_of(row);
  *scale = to_bf16(std::max(std::max(range.high, -range.low) / kMaxE4m3, kLeastScale));
  const float divisor = from_bf16(*scale);
  for (const float value : row) *codes++ = to_e4m3(value / divisor);
}

bool all_in_range(std::span<const float> values) {
  int outside = 0;
  for (const float value : values) outside |= !(std::fabs(value) <= kLargestWeight);
  return outside == 0;
}

}  // namespace

void check_quantize_target(WeightFormat format) {
  if (!is_quantized(format) || format == WeightFormat::kNvfp4) reject("weights can be quantized to fp8, int8 or int4");
}

void refuse_requantizing(std::string_view module, std::string_view format) {
  reject("the checkpoint is already quantized ({} is {}); quantize the original instead", printable(module), format);
}

bool is_embedding_table(std::string_view module) {
  return module.find("embed_tokens") != std::string_view::npos || module.ends_with("word_embeddings");
}

bool should_quantize(std::string_view module, int cols, WeightFormat format) {
  const auto mentions = [&](std::string_view word) { return module.find(word) != std::string_view::npos; };
  const bool routes =
      mentions("router") || mentions("centroids") || module.ends_with(".gate") || module.ends_with("expert_gate");
  if (routes || mentions("vision") || mentions("visual") || mentions("audio")) return false;
  // The published FP8 layout has no quantized embedding tables.
  if (format == WeightFormat::kFp8) return cols % kFp8ColumnMultiple == 0 && !is_embedding_table(module);
  return cols % kAffineGroupSize == 0;
}

QuantizedPlanes::QuantizedPlanes(WeightFormat format, int rows, int cols)
    : view_{.format = format, .rows = rows, .cols = cols} {
  struct Storage {
    std::unique_ptr<uint8_t[]> codes;  // Not a vector, so that the threads are the first to touch its pages.
    std::vector<uint16_t> scales;
    std::vector<uint16_t> biases;
  };
  const bool affine = format != WeightFormat::kFp8;
  view_.group_size = affine ? kAffineGroupSize : cols;
  STRETTO_CHECK(cols % view_.group_size == 0 && cols % kLanes == 0);
  const size_t row_bytes = static_cast<size_t>(cols) * value_bits(format) / 8;
  groups_ = cols / view_.group_size;
  const auto storage = std::make_shared<Storage>();
  storage->codes = std::make_unique_for_overwrite<uint8_t[]>(rows * row_bytes);
  storage->scales.resize(rows * groups_);
  storage->biases.resize(affine ? rows * groups_ : 0);
  codes_ = storage->codes.get();
  scales_ = storage->scales.data();
  biases_ = storage->biases.data();

  const auto bytes = [](const void* data) { return static_cast<const std::byte*>(data); };
  view_.values = {bytes(codes_), row_bytes};
  view_.scales = {bytes(scales_), groups_ * sizeof(uint16_t)};
  if (affine) view_.biases = {bytes(biases_), groups_ * sizeof(uint16_t)};
  view_.owner = storage;
}

void read_row_to_quantize(const WeightView& source, int64_t row, std::string_view module, std::span<float> out) {
  dequantize_row(source, row, out);
  if (!all_in_range(out)) fail("cannot quantize {}: it holds NaN, infinite or huge values", printable(module));
}

WeightView quantize_matrix(const WeightView& source, WeightFormat format, std::string_view module) {
  QuantizedPlanes planes(format, source.rows, source.cols);
  for_row_ranges(source, [&](int first, int end) {
    std::vector<float> values(source.cols);
    for (int row = first; row < end; ++row) {
      read_row_to_quantize(source, row, module, values);
      if (format == WeightFormat::kFp8) {
        quantize_fp8_row(values, planes.codes(row), planes.scales(row));
      } else {
        quantize_affine_row(values, value_bits(format), planes.codes(row), planes.scales(row), planes.biases(row));
      }
    }
  });
  return planes.view();
}

}  // namespace stretto
