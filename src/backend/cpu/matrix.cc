#include "backend/cpu/matrix.h"

#include <algorithm>
#include <optional>

#include "base/error.h"

namespace stretto::cpu {
namespace {

int total_rows(std::span<const WeightView> parts) {
  int rows = 0;
  for (const WeightView& part : parts) rows += part.rows;
  return rows;
}

// The rows of a stack from `first` to the end of the part that holds it, and at most `limit` of them.
WeightView rows_from(std::span<const WeightView> parts, int first, int limit) {
  for (; first >= parts.front().rows; parts = parts.subspan(1)) first -= parts.front().rows;
  return parts.front().row_range(first, std::min(limit, parts.front().rows - first));
}

// The number z for which every bias is exactly -z * scale, if there is one.
std::optional<float> shared_zero_point(const WeightView& view) {
  std::optional<float> zero_point;
  for (int row = 0; row < view.rows; ++row) {
    for (int group = 0; group < view.cols / view.group_size; ++group) {
      const float scale = load_float(view.scale_type, view.scales.row(row), group);
      const float bias = load_float(view.scale_type, view.biases.row(row), group);
      if (!zero_point && scale != 0) zero_point = -bias / scale;
      if (bias != -zero_point.value_or(0) * scale) return std::nullopt;
    }
  }
  return zero_point;
}

bool has_six_bit_codes(const WeightView& view) {
  for (int row = 0; row < view.rows; ++row) {
    uint64_t bits = 0;
    for (int word = 0; word < view.cols / 8; ++word) bits |= load_unaligned<uint64_t>(view.values.row(row), word);
    if ((bits & 0xC0C0C0C0C0C0C0C0) != 0) return false;
  }
  return true;
}

StripLayout layout_of(const WeightView& view) {
  StripLayout layout{view.format, view.scale_type, view.cols};
  if (is_affine(view.format)) {
    if (view.group_size <= 0 || view.group_size % kPieceColumns != 0 || view.cols % view.group_size != 0) {
      reject("groups of {} weights must be a multiple of 16 that divides a row of {}", view.group_size, view.cols);
    }
    layout.block_columns = view.group_size;
    layout.zero_point = shared_zero_point(view);
    layout.six_bit_codes = view.format == WeightFormat::kAffine8 && has_six_bit_codes(view);
  } else if (view.format == WeightFormat::kFp8 && view.group_size > 0 && view.group_size < view.cols) {
    if (view.group_size % kFp8GroupColumns != 0)
      reject("groups of {} FP8 weights must be a multiple of 128", view.group_size);
    layout.block_columns = kFp8GroupColumns;
    layout.scale_type = FloatType::kF32;
  }
  if (view.format == WeightFormat::kNvfp4) {
    STRETTO_CHECK(view.scale_type == FloatType::kE4m3 && view.cols % kFloatBlockColumns == 0);
  } else if (is_affine(view.format) || view.format == WeightFormat::kFp8) {
    STRETTO_CHECK(view.scale_type != FloatType::kE4m3);
  }
  return layout;
}

int form_of(const Kernels& kernels, const StripLayout& layout) {
  return static_cast<int>(is_affine(layout.format) ? kernels.affine_input_form(layout) : InputForm::kFloat);
}

void multiply_strip(const Kernels& kernels, const Strip& strip, const PackedRows& input, float* sums) {
  const auto kernel = is_affine(strip.layout.format) ? kernels.multiply_affine : kernels.multiply_floats;
  kernel(strip, input.forms[form_of(kernels, strip.layout)], input.count, sums);
}

}  // namespace

PackedMatrix::PackedMatrix(const MatrixSource& source, Machine& machine, Arena& arena)
    : Matrix(total_rows(source.parts), source.parts.empty() ? 0 : source.parts.front().cols),
      activation_(source.activation) {
  const bool gated = !source.gate_parts.empty();
  STRETTO_CHECK(outputs() > 0 && inputs() > 0 && (!gated || total_rows(source.gate_parts) == outputs()));

  // The strips' sources, in the order in which a matmul reads them, which is also their order in memory.
  std::vector<WeightView> views;
  for (int first = 0; first < outputs(); first += bands_.back().outputs) {
    const int limit = gated ? rows_from(source.gate_parts, first, kStripOutputs).rows : kStripOutputs;
    views.push_back(rows_from(source.parts, first, limit));
    bands_.push_back({first, views.back().rows});
    if (gated) views.push_back(rows_from(source.gate_parts, first, views.back().rows));
  }
  const int strips = static_cast<int>(views.size());
  const auto strip = [&](int index) -> Strip& {
    return !gated ? bands_[index].values : index % 2 == 0 ? bands_[index / 2].values : bands_[index / 2].gates;
  };
  const int64_t work = int64_t{outputs()} * inputs();
  machine.pool.run(strips, work / kPieceColumns, [&](int index, int) {
    STRETTO_CHECK(views[index].cols == inputs());
    strip(index).layout = layout_of(views[index]);
  });

  std::vector<size_t> offsets;
  for (int index = 0; index < strips; ++index) {
    reads_form_[form_of(machine.kernels, strip(index).layout)] = true;
    offsets.push_back(bytes_);
    bytes_ += strip(index).layout.bytes();
  }
  memory_ = arena.take(bytes_);
  machine.pool.run(strips, work, [&](int index, int) {
    std::byte* data = memory_.get() + offsets[index];
    machine.kernels.pack_strip(views[index], strip(index).layout, data);
    strip(index).data = data;
  });
}

size_t PackedMatrix::form_bytes(int form, int rows) const {
  if (!reads_form_[form]) return 0;
  return round_up<size_t>(rows * input_row_bytes(static_cast<InputForm>(form), inputs()), kCacheLine);
}

size_t PackedMatrix::input_bytes(int rows) const {
  size_t bytes = 0;
  for (int form = 0; form < kInputForms; ++form) bytes += form_bytes(form, rows);
  return bytes;
}

PackedRows PackedMatrix::place_input(int rows, std::byte* memory) const {
  PackedRows input{rows};
  for (int form = 0; form < kInputForms; memory += form_bytes(form++, rows)) input.forms[form] = memory;
  return input;
}

void PackedMatrix::pack_row(const Kernels& kernels, const float* x, int row, const PackedRows& input) const {
  for (int index = 0; index < kInputForms; ++index) {
    if (!reads_form_[index]) continue;
    if (const auto form = static_cast<InputForm>(index); form == InputForm::kFloat) {
      kernels.pack_floats(x, inputs(), row, input.count, input.forms[index]);
    } else {
      kernels.quantize(x, inputs(), form, row, input.count, input.forms[index]);
    }
  }
}

void PackedMatrix::multiply(const Kernels& kernels, const Band& band, const PackedRows& input, float* sums,
                            float* spare) const {
  multiply_strip(kernels, band.values, input, sums);
  if (band.gates.data == nullptr) return;
  multiply_strip(kernels, band.gates, input, spare);
  kernels.gate(sums, spare, activation_, input.count * kStripOutputs, sums);
}

void PackedMatrix::read_row(const Kernels& kernels, int output, float* out) const {
  STRETTO_CHECK(output >= 0 && output < outputs());
  const Band& band = *std::prev(std::ranges::upper_bound(bands_, output, {}, &Band::first_output));
  kernels.read_weights(band.values, output - band.first_output, out);
}

}  // namespace stretto::cpu
