#include "checkpoint/adapter/merge.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>

#include "base/dequantize.h"
#include "base/error.h"
#include "base/floats.h"
#include "base/rounding.h"
#include "checkpoint/names.h"
#include "checkpoint/parallel.h"

namespace stretto {
namespace {

constexpr int kRowsPerTask = 64;

// One of the two low-rank matrices as row-major [count, rows, cols], however it is stored.
std::vector<float> read_factor(const LoraUpdate& update, const Tensor& tensor, int count, int64_t rows, int64_t cols) {
  Shape expected = update.transposed ? Shape{cols, rows} : Shape{rows, cols};
  if (count > 1) expected.insert(expected.begin(), count);
  if (tensor.shape != expected || (count > 1 && update.transposed)) {
    fail("the adapter does not fit the model: {} has a matrix of the shape {}, where {} is expected",
         printable(update.name), format_shape(tensor.shape), format_shape(expected));
  }
  std::vector<float> stored = read_floats(tensor);
  if (!update.transposed) return stored;
  std::vector<float> values(stored.size());
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) values[row * cols + col] = stored[col * rows + row];
  }
  return values;
}

// row += scale * up . down, where `down` is [rank, row.size()].
void add_update(std::span<float> row, float scale, std::span<const float> up, const float* down) {
  for (const float weight : up) {
    const float factor = scale * weight;
    for (size_t col = 0; col < row.size(); ++col) row[col] += factor * down[col];
    down += row.size();
  }
}

void set_length(std::span<float> row, float length) {
  const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
  const auto factor = static_cast<float>(squares > 0 ? length / std::sqrt(squares) : 0);
  for (float& value : row) value *= factor;
}

void store_row(std::span<const float> row, WeightFormat format, std::byte* out) {
  if (format == WeightFormat::kF32) {
    std::memcpy(out, row.data(), row.size_bytes());
  } else if (format == WeightFormat::kF16) {
    std::ranges::transform(row, reinterpret_cast<uint16_t*>(out), [](float value) { return to_f16(value); });
  } else {
    std::ranges::transform(row, reinterpret_cast<uint16_t*>(out), [](float value) { return to_bf16(value); });
  }
}

}  // namespace

std::vector<float> read_floats(const Tensor& tensor) {
  const FloatType type = float_type(tensor.type).value_or(FloatType::kF32);
  std::vector<float> values(tensor.bytes.size() / float_bytes(type));
  for (size_t i = 0; i < values.size(); ++i) values[i] = load_float(type, tensor.bytes.data(), i);
  return values;
}

WeightView merge_lora(const WeightView& base, int count, const LoraUpdate& update) {
  STRETTO_CHECK(update.up && update.down);
  const int rows_each = base.rows / count;
  const int64_t rank = update.transposed ? update.up->shape.front() : update.up->shape.back();
  const std::vector<float> up = read_factor(update, *update.up, count, rows_each, rank);
  const std::vector<float> down = read_factor(update, *update.down, count, rank, base.cols);
  const std::vector<float> lengths = update.magnitude ? read_floats(*update.magnitude) : std::vector<float>();
  if (update.magnitude && std::ssize(lengths) != base.rows) {
    fail("the adapter does not fit the model: {} has {} magnitudes for {} rows", printable(update.name), lengths.size(),
         base.rows);
  }
  for (const std::vector<float>* values : {&up, &down, &lengths}) {
    if (!std::ranges::all_of(*values, [&](float value) { return std::isfinite(update.scale * value); })) {
      fail("the adapter holds NaN or infinite values for {}", printable(update.name));
    }
  }

  WeightView merged{
      .format = is_quantized(base.format) ? WeightFormat::kBf16 : base.format, .rows = base.rows, .cols = base.cols};
  if (base.values.data == nullptr) return merged;
  const size_t row_bytes = static_cast<size_t>(base.cols) * value_bits(merged.format) / 8;
  const std::shared_ptr<std::byte[]> bytes = std::make_unique_for_overwrite<std::byte[]>(base.rows * row_bytes);
  run_in_parallel(ceil_div(base.rows, kRowsPerTask), [&](int task) {
    std::vector<float> values(base.cols);
    for (int row = task * kRowsPerTask; row < std::min((task + 1) * kRowsPerTask, base.rows); ++row) {
      dequantize_row(base, row, values);
      add_update(values, update.scale, std::span(up).subspan(row * rank, rank),
                 &down[row / rows_each * rank * base.cols]);
      if (!lengths.empty()) set_length(values, lengths[row]);
      store_row(values, merged.format, bytes.get() + row * row_bytes);
    }
  });
  merged.values = {bytes.get(), row_bytes};
  merged.owner = bytes;
  return merged;
}

}  // namespace stretto
