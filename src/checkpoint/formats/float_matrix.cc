// FP8 and NVFP4, as transformers, compressed-tensors and ModelOpt write them.
#include <algorithm>
#include <cmath>

#include "base/floats.h"
#include "base/log.h"
#include "base/rounding.h"
#include "checkpoint/formats/matrix_reader.h"
#include "checkpoint/planes.h"

namespace stretto {
namespace {

constexpr int kFp8GroupSize = 128;  // The only one, besides a whole row, that the kernels take.

// The scales of an FP8 matrix, or of a stack of them: [matrices, rows / tile.rows, cols / tile.cols], rounded up.
class Fp8Scales {
 public:
  Fp8Scales(const MatrixRequest& request, const std::string& name)
      : tensor_(request.tensors.take(name)),
        type_(tensor_.type == DType::kE8m0 ? FloatType::kBf16 : request.tensors.wide_float_type(name)),
        matrix_rows_(static_cast<int>(request.shape.end()[-2])),
        tile_(find_tile(request, name)),
        across_(ceil_div(request.cols, tile_.cols)) {}

  FloatType type() const { return type_; }
  int tile_cols() const { return tile_.cols; }

  float at(int row, int col) const {
    const int64_t down = ceil_div(matrix_rows_, tile_.rows);
    const int64_t index = (row / matrix_rows_ * down + row % matrix_rows_ / tile_.rows) * across_ + col / tile_.cols;
    const size_t element = count() == 1 ? 0 : index;
    // E8M0 is a bare exponent.
    if (tensor_.type == DType::kE8m0) return from_bf16(load_unaligned<uint8_t>(tensor_.bytes.data(), element) << 7);
    return load_float(type_, tensor_.bytes.data(), element);
  }

 private:
  int64_t count() const { return static_cast<int64_t>(tensor_.bytes.size() / dtype_bytes(tensor_.type)); }

  ScaleTile find_tile(const MatrixRequest& request, const std::string& name) const {
    if (count() == 1 || count() == request.rows / matrix_rows_) return {matrix_rows_, request.cols};
    Shape shape(request.shape.begin(), request.shape.end() - 1);
    if (tensor_.shape == shape || tensor_.shape == with_last(request.shape, 1)) return {1, request.cols};
    const ScaleTile tile = request.quantization.fp8_tile();
    shape.back() = ceil_div<int64_t>(matrix_rows_, tile.rows);
    shape.push_back(ceil_div<int64_t>(request.cols, tile.cols));
    request.tensors.take(name, shape);
    return {std::min(tile.rows, matrix_rows_), std::min(tile.cols, request.cols)};
  }

  const Tensor& tensor_;
  FloatType type_;
  int matrix_rows_;
  ScaleTile tile_;
  int across_;
};

WeightView expand_fp8(const MatrixRequest& request, const ByteRows& codes, const Fp8Scales& scales) {
  warn_once(strformat("{}: FP8 weights with a scale for each {} columns are held in 16 bits", request.tensors.source(),
                      scales.tile_cols()));
  WeightView view{.format = WeightFormat::kBf16, .rows = request.rows, .cols = request.cols};
  if (request.detail == WeightDetail::kShapes) return view;
  const WritableRows values = allocate_plane(view, &WeightView::values);
  for_row_ranges(view, [&](int first, int end) {
    for (int row = first; row < end; ++row) {
      for (int col = 0; col < view.cols; ++col) {
        const float code = load_float(FloatType::kE4m3, codes.row(row), col);
        values.row<uint16_t>(row)[col] = to_bf16(code * scales.at(row, col));
      }
    }
  });
  return view;
}

float read_scalar(TypedTensors& tensors, const std::string& name) {
  const Tensor& tensor = tensors.take(name, tensors.take(name).shape.empty() ? Shape{} : Shape{1});
  return load_float(tensors.wide_float_type(name), tensor.bytes.data(), 0);
}

}  // namespace

WeightView read_fp8(const MatrixRequest& request) {
  TypedTensors& tensors = request.tensors;
  const Tensor& codes = tensors.take(request.weight, request.shape);
  // Despite its name, weight_scale_inv is a factor too: it undoes the scaling that made the codes.
  const std::string inverse = request.weight + "_scale_inv";
  const Fp8Scales scales(request, tensors.has(inverse) ? inverse : request.weight + "_scale");
  tensors.skip_if_zero(request.weight + "_zero_point");

  const bool per_row = scales.tile_cols() == request.cols;
  if (!per_row && scales.tile_cols() % kFp8GroupSize != 0) return expand_fp8(request, rows_of(codes), scales);
  WeightView view{.format = WeightFormat::kFp8,
                  .rows = request.rows,
                  .cols = request.cols,
                  .group_size = per_row ? request.cols : kFp8GroupSize,
                  .scale_type = scales.type(),
                  .owner = codes.owner};
  if (request.detail == WeightDetail::kShapes) return view;
  view.values = rows_of(codes);
  const WritableRows plane = allocate_plane(view, &WeightView::scales);
  for_row_ranges(view, [&](int first, int end) {
    for (int row = first; row < end; ++row) {
      for (int col = 0; col < view.cols; col += view.group_size) {
        store_float(view.scale_type, scales.at(row, col), plane.row<std::byte>(row), col / view.group_size);
      }
    }
  });
  return view;
}

WeightView read_nvfp4(const MatrixRequest& request) {
  TypedTensors& tensors = request.tensors;
  const std::string& name = request.weight;
  const Tensor& scales =
      tensors.take(name + "_scale", with_last(request.shape, request.whole_groups(kNvfp4GroupSize)), DType::kE4m3);
  const Tensor& codes = tensors.take(name, with_last(request.shape, request.cols / 2));
  // ModelOpt stores a factor, and compressed-tensors a divisor.
  const float global_scale = tensors.has(name + "_global_scale") ? 1 / read_scalar(tensors, name + "_global_scale")
                                                                 : read_scalar(tensors, name + "_scale_2");
  if (!std::isfinite(global_scale)) fail("{}: the global scale of {} is not finite", tensors.source(), name);
  WeightView view{.format = WeightFormat::kNvfp4,
                  .rows = request.rows,
                  .cols = request.cols,
                  .values = rows_of(codes),
                  .group_size = kNvfp4GroupSize,
                  .scale_type = FloatType::kE4m3,
                  .scales = rows_of(scales),
                  .global_scale = global_scale,
                  .owner = codes.owner};
  add_owner(view, scales.owner);  // A module's tensors may lie in different shards.
  return view;
}

}  // namespace stretto
