// The arguments of the row-wise ops and the matmuls. Unless a field says otherwise it is F32; "operand" means
// DeviceProperties::operand, and "any" either of the two.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "backend/rows.h"
#include "base/weight_view.h"

namespace stretto {

struct ExpertChoice;

enum class Activation : uint8_t { kIdentity, kSilu, kGeluTanh, kSigmoid };

// What to make a Matrix from. All views have the same `cols`, but their formats may differ.
struct MatrixSource {
  std::vector<WeightView> parts;  // Stacked along the outputs, as q, k and v are.

  // If present, as many rows as `parts`, and the matmul is activation(gate . x) * (parts . x).
  std::vector<WeightView> gate_parts;
  Activation activation = Activation::kIdentity;
};

// Weights on the device, in whatever layout their back end likes.
class Matrix {
 public:
  Matrix(int outputs, int inputs) : outputs_(outputs), inputs_(inputs) {}
  virtual ~Matrix() = default;

  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  virtual size_t bytes() const = 0;

 private:
  int outputs_;
  int inputs_;
};

struct ExpertSource {
  MatrixSource gate_up;  // Gated, [intermediate, hidden].
  MatrixSource down;     // [hidden, intermediate].
};

// The experts of one layer, all of one shape.
class ExpertBank {
 public:
  virtual ~ExpertBank() = default;
  virtual size_t bytes() const = 0;
};

// out = scale * (x . weights^T), or out += that.
struct Matmul {
  Rows x;  // Operand. It starts on a multiple of 8 elements, and its stride is one.
  const Matrix* weights = nullptr;
  Rows out;  // Any; F32 to accumulate.
  bool accumulate = false;
  float scale = 1;
};

// With y = weight * x / sqrt(mean(x^2) + epsilon): out = scale * (residual + y). `out` may be `x` or `residual`.
struct Norm {
  Rows x;
  Rows weight;  // [1, group]; optional.
  float epsilon = 0;
  Rows out;       // Any.
  Rows residual;  // Optional.
  float scale = 1;
  int group = 0;  // Each run of this many columns is normalized on its own; 0 is the whole row.
};

// out = clamp(a_scale * a + b_scale * b, low, high). Without `b` it is a copy or a conversion. `out` may be `a` or `b`.
struct Combine {
  Rows a;  // Any.
  float a_scale = 1;
  Rows b;  // Any; optional.
  float b_scale = 1;
  Rows out;  // Any.
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
};

// out = x * activation(gate). A gate of width 1 applies to the whole row. `out` may be `x`.
struct Gate {
  Rows x;  // Any.
  Rows gate;
  Activation activation = Activation::kIdentity;
  Rows out;  // Any.
};

// out = the sum, in the order of a row's choices, of weight * down(gate_up(x)); or out += that.
struct Experts {
  Rows x;                           // Operand.
  ExpertChoice* choices = nullptr;  // Device memory, [rows, top_k], from the last Route.
  int top_k = 0;
  const ExpertBank* bank = nullptr;
  Rows out;
  bool accumulate = false;
};

}  // namespace stretto
