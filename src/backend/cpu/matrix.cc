#include "backend/cpu/matrix.h"

#include <algorithm>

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

StripLayout layout_of(const WeightView& view) {
  StripLayout layout{view.format, view.scale_type, view.cols};
  if (is_affine(view.format)) {
    if (view.group_size <= 0 || view.group_size % 32 != 0 || view.cols % view.group_size != 0) {
      reject("groups of {} weights must be a multiple of 32 that divides a row of {}", view.group_size, view.cols);
    }
    layout.block_columns = view.group_size;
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

  // Strips lie in the order in which a matmul reads them.
  struct Placement {
    WeightView view;
    size_t offset;
  };
  std::vector<Placement> placements;
  const auto place = [&](const WeightView& view, Strip& strip) {
    STRETTO_CHECK(view.cols == inputs());
    strip.layout = layout_of(view);
    reads_form_[form_of(machine.kernels, strip.layout)] = true;
    placements.push_back({view, bytes_});
    bytes_ += strip.layout.bytes();
  };
  for (int first = 0; first < outputs(); first += bands_.back().outputs) {
    const int limit = gated ? rows_from(source.gate_parts, first, kStripOutputs).rows : kStripOutputs;
    const WeightView values = rows_from(source.parts, first, limit);
    Band& band = bands_.emplace_back(Band{first, values.rows});
    place(values, band.values);
    if (gated) place(rows_from(source.gate_parts, first, values.rows), band.gates);
  }

  memory_ = arena.take(bytes_);
  const int strips_per_band = gated ? 2 : 1;
  machine.pool.run(static_cast<int>(placements.size()), static_cast<int64_t>(bytes_), [&](int task, int) {
    Band& band = bands_[task / strips_per_band];
    Strip& strip = task % strips_per_band == 0 ? band.values : band.gates;
    std::byte* data = memory_.get() + placements[task].offset;
    machine.kernels.pack_strip(placements[task].view, strip.layout, data);
    strip.data = data;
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
