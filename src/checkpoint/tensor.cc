#include "checkpoint/tensor.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/format.h"

namespace stretto {
namespace {

struct DTypeInfo {
  std::string_view name;
  size_t bytes;
};

// In the order of DType.
constexpr auto kDTypes = std::to_array<DTypeInfo>({{"BOOL", 1},
                                                   {"U8", 1},
                                                   {"I8", 1},
                                                   {"U16", 2},
                                                   {"I16", 2},
                                                   {"U32", 4},
                                                   {"I32", 4},
                                                   {"U64", 8},
                                                   {"I64", 8},
                                                   {"F8_E4M3", 1},
                                                   {"F8_E5M2", 1},
                                                   {"F8_E8M0", 1},
                                                   {"F16", 2},
                                                   {"BF16", 2},
                                                   {"F32", 4},
                                                   {"F64", 8}});

}  // namespace

std::string_view dtype_name(DType type) { return kDTypes[static_cast<size_t>(type)].name; }

std::optional<DType> dtype_named(std::string_view name) {
  const auto* found = std::ranges::find(kDTypes, name, &DTypeInfo::name);
  if (found == kDTypes.end()) return std::nullopt;
  return static_cast<DType>(found - kDTypes.begin());
}

size_t dtype_bytes(DType type) { return kDTypes[static_cast<size_t>(type)].bytes; }

std::optional<FloatType> float_type(DType type) {
  switch (type) {
    case DType::kBf16: return FloatType::kBf16;
    case DType::kF16: return FloatType::kF16;
    case DType::kF32: return FloatType::kF32;
    case DType::kE4m3: return FloatType::kE4m3;
    default: return std::nullopt;
  }
}

std::optional<uint64_t> tensor_bytes(DType type, const Shape& shape) {
  auto bytes = static_cast<int64_t>(dtype_bytes(type));
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) return std::nullopt;
  }
  return bytes;
}

Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

std::string format_shape(const Shape& shape) {
  std::vector<std::string> sizes;
  sizes.reserve(shape.size());
  for (const int64_t size : shape) sizes.push_back(std::to_string(size));
  return strformat("[{}]", join(sizes, ", "));
}

ByteRows rows_of(const Tensor& tensor) { return {tensor.bytes.data(), tensor.shape.back() * dtype_bytes(tensor.type)}; }

std::optional<WeightView> plain_view(const Tensor& tensor) {
  if (tensor.shape.size() < 2 || tensor.bytes.empty()) return std::nullopt;
  WeightView view{.values = rows_of(tensor), .owner = tensor.owner};
  switch (tensor.type) {
    case DType::kBf16: view.format = WeightFormat::kBf16; break;
    case DType::kF16: view.format = WeightFormat::kF16; break;
    case DType::kF32: view.format = WeightFormat::kF32; break;
    default: return std::nullopt;
  }
  const auto rows = static_cast<int64_t>(tensor.bytes.size() / view.values.stride);
  if (std::max(rows, tensor.shape.back()) > std::numeric_limits<int>::max()) return std::nullopt;
  view.rows = static_cast<int>(rows);
  view.cols = static_cast<int>(tensor.shape.back());
  return view;
}

}  // namespace stretto
