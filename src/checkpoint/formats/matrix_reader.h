// From a module's tensors in a safetensors or PyTorch file to a WeightView, for each way of quantizing it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/file.h"
#include "checkpoint/formats/quantization_config.h"
#include "checkpoint/tensor.h"
#include "checkpoint/tensor_table.h"
#include "checkpoint/weights.h"

namespace stretto {

// Adds checks of type to the table's checks of shape.
class TypedTensors : public TensorTable<Tensor> {
 public:
  using TensorTable::take;
  using TensorTable::TensorTable;

  const Tensor& take(const std::string& name, const Shape& shape, DType type) {
    if (take(name).type != type) fail_type(name, dtype_name(type));
    return take(name, shape);
  }

  // The type of a tensor that must be BF16, F16 or F32.
  FloatType wide_float_type(const std::string& name) {
    const std::optional<FloatType> type = float_type(take(name).type);
    if (!type || type == FloatType::kE4m3) fail_type(name, "BF16, F16 or F32");
    return *type;
  }

  // The last size of a tensor, or 1 for a scalar.
  int64_t width(const std::string& name) { return take(name).shape.empty() ? 1 : take(name).shape.back(); }

  // Marks the tensor as used if there is one and all its bits are zero.
  void skip_if_zero(const std::string& name) {
    if (has(name) && as_text(peek(name).bytes).find_first_not_of('\0') == std::string_view::npos) take(name);
  }

  [[noreturn]] void fail_type(const std::string& name, std::string_view expected) {
    fail("{}: tensor {} has the type {}, but must have {}", source(), name, dtype_name(take(name).type), expected);
  }
};

struct MatrixRequest {
  TypedTensors& tensors;
  const QuantizationConfig& quantization;
  WeightDetail detail;
  std::string module;
  std::string weight;  // The name of the module's main tensor.
  Shape shape;         // [rows, cols], or [count, rows, cols] for a stack.
  int rows;            // Of all matrices in a stack.
  int cols;

  // How many groups a row has; throws unless they divide it.
  int64_t whole_groups(int group_size) const {
    if (cols % group_size == 0) return cols / group_size;
    fail("{}: the {} columns of {} do not divide into groups of {}", tensors.source(), cols, module, group_size);
  }
};

// float_matrix.cc
WeightView read_fp8(const MatrixRequest& request);
WeightView read_nvfp4(const MatrixRequest& request);

// integer_matrix.cc
WeightView read_mlx(const MatrixRequest& request);
WeightView read_awq_or_gptq(const MatrixRequest& request);
WeightView read_compressed_integers(const MatrixRequest& request);

}  // namespace stretto
