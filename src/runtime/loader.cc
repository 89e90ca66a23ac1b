#include "runtime/loader.h"

#include <algorithm>

#include "base/dequantize.h"
#include "base/floats.h"

namespace stretto {
namespace {

class ShapeOnly final : public Matrix {
 public:
  using Matrix::Matrix;
  size_t bytes() const override { return 0; }
};

// Scales and biases included. A back end holds no weight in more bits than its matmuls read.
double bytes_per_weight(const WeightView& view, Element operand) {
  const double widest = operand == Element::kF32 ? 4 : 2;
  const double codes = std::min(value_bits(view.format) / 8.0, widest);
  if (!is_quantized(view.format)) return codes;
  const int planes = view.format == WeightFormat::kAffine4 || view.format == WeightFormat::kAffine8 ? 2 : 1;
  return codes + planes * std::min<double>(float_bytes(view.scale_type), widest) / view.group_size;
}

}  // namespace

WeightTotals Loader::measure(const MatrixSource& source) const {
  WeightTotals size;
  for (const auto* views : {&source.parts, &source.gate_parts}) {
    for (const WeightView& view : *views) {
      const uint64_t count = static_cast<uint64_t>(view.rows) * view.cols;
      size.parameters += count;
      if (view.format == WeightFormat::kFp8) size.fp8_parameters += count;
      size.bytes += static_cast<uint64_t>(count * bytes_per_weight(view, backend.properties().operand));
    }
  }
  return size;
}

std::unique_ptr<Matrix> Loader::matrix(const std::string& module, int rows, int cols) {
  return matrix({.parts = {weights.matrix(module, rows, cols)}});
}

std::unique_ptr<Matrix> Loader::matrix(const MatrixSource& source) {
  const WeightTotals size = measure(source);
  totals_.parameters += size.parameters;
  totals_.fp8_parameters += size.fp8_parameters;
  if (dry_run_) {
    totals_.bytes += size.bytes;
    int outputs = 0;
    for (const WeightView& part : source.parts) outputs += part.rows;
    return std::make_unique<ShapeOnly>(outputs, source.parts.front().cols);
  }
  std::unique_ptr<Matrix> loaded = backend.load(source);
  totals_.bytes += loaded->bytes();
  weights.release_pages();
  return loaded;
}

std::unique_ptr<ExpertBank> Loader::experts(std::span<const ExpertSource> sources) {
  for (const ExpertSource& expert : sources) {
    for (const WeightTotals size : {measure(expert.gate_up), measure(expert.down)}) {
      totals_.parameters += size.parameters;
      totals_.fp8_parameters += size.fp8_parameters;
      if (dry_run_) totals_.bytes += size.bytes;
    }
  }
  if (dry_run_) return nullptr;
  std::unique_ptr<ExpertBank> bank = backend.load(sources);
  totals_.bytes += bank->bytes();
  weights.release_pages();
  return bank;
}

DeviceFloats Loader::norm(const std::string& module, int width, float offset) {
  std::vector<float> values = weights.floats(module + ".weight", {width});
  for (float& value : values) value += offset;
  totals_.parameters += width;
  return floats(values);
}

DeviceFloats Loader::vector(const std::string& tensor, int width) {
  totals_.parameters += width;
  return floats(weights.floats(tensor, {width}));
}

DeviceFloats Loader::floats(std::span<const float> values, int rows) {
  const int width = static_cast<int>(values.size()) / rows;
  DeviceFloats result{upload(std::as_bytes(values))};
  result.rows = {result.memory.get(), rows, width, width, Element::kF32};
  return result;
}

Buffer Loader::tokens(std::span<const Token> values) { return upload(std::as_bytes(values)); }

float Loader::scalar(const std::string& tensor) {
  totals_.parameters += 1;
  return weights.floats(tensor, {1}).front();
}

Buffer Loader::upload(std::span<const std::byte> bytes) {
  totals_.bytes += bytes.size();
  if (dry_run_) return nullptr;
  Buffer memory = backend.allocate(bytes.size());
  backend.upload(bytes, memory.get());
  return memory;
}

}  // namespace stretto
