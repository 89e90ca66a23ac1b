#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "backend/cpu/machine.h"
#include "backend/ops.h"

namespace stretto::cpu {

// Some rows of activations, in each form that a matrix reads.
struct PackedRows {
  int count = 0;
  std::array<std::byte*, kInputForms> forms{};
};

class PackedMatrix final : public Matrix {
 public:
  // Up to kStripOutputs outputs, all from one part of the source.
  struct Band {
    int first_output = 0;
    int outputs = 0;
    Strip values;
    Strip gates;  // Without data unless the matrix is gated.
  };

  PackedMatrix(const MatrixSource& source, Machine& machine, Arena& arena);

  size_t bytes() const override { return bytes_; }
  std::span<const Band> bands() const { return bands_; }

  size_t input_bytes(int rows) const;
  PackedRows place_input(int rows, std::byte* memory) const;
  void pack_row(const Kernels& kernels, const float* x, int row, const PackedRows& input) const;

  // sums[input.count, kStripOutputs] = the band's outputs. `spare` is as large.
  void multiply(const Kernels& kernels, const Band& band, const PackedRows& input, float* sums, float* spare) const;

  void read_row(const Kernels& kernels, int output, float* out) const;

 private:
  size_t form_bytes(int form, int rows) const;

  std::vector<Band> bands_;
  Activation activation_;
  std::array<bool, kInputForms> reads_form_{};
  size_t bytes_ = 0;
  std::shared_ptr<std::byte> memory_;
};

inline const PackedMatrix& packed(const Matrix& matrix) { return static_cast<const PackedMatrix&>(matrix); }

}  // namespace stretto::cpu
