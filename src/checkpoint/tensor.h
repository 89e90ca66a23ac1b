// A tensor as a file holds it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/weight_view.h"

namespace stretto {

enum class DType : uint8_t {
  kBool,
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kU64,
  kI64,
  kE4m3,
  kE5m2,
  kE8m0,
  kF16,
  kBf16,
  kF32,
  kF64
};

using Shape = std::vector<int64_t>;

inline constexpr size_t kMaxRank = 16;

struct Tensor {
  DType type = DType::kU8;
  Shape shape;
  std::span<const std::byte> bytes;  // Row-major, at any alignment.
  std::shared_ptr<const void> owner;
};

using TensorMap = std::map<std::string, Tensor, std::less<>>;

// Names are those of safetensors.
std::string_view dtype_name(DType type);
std::optional<DType> dtype_named(std::string_view name);

size_t dtype_bytes(DType type);
std::optional<FloatType> float_type(DType type);

// Nothing if a dimension is negative or the size overflows.
std::optional<uint64_t> tensor_bytes(DType type, const Shape& shape);

Shape with_last(Shape shape, int64_t size);

// "[2, 3]".
std::string format_shape(const Shape& shape);

// The last dimension runs along a row, and all the others count rows.
ByteRows rows_of(const Tensor& tensor);

// A BF16, F16 or F32 tensor as a matrix, if it is one of these and has two or more dimensions.
std::optional<WeightView> plain_view(const Tensor& tensor);

}  // namespace stretto
