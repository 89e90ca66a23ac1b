// Integer codes with a scale for each group, as MLX, AWQ, GPTQ and compressed-tensors write them. All become affine.
#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include "base/dequantize.h"
#include "base/floats.h"
#include "base/log.h"
#include "base/rounding.h"
#include "checkpoint/formats/matrix_reader.h"
#include "checkpoint/planes.h"

namespace stretto {
namespace {

constexpr int kWordBits = 32;
constexpr int kLeastGroupSize = 16;  // The kernels take the powers of two from this to the next.
constexpr int kLargestGroupSize = 128;

// AWQ packs eight outputs into a word. Output i is in this nibble.
constexpr std::array<int, 8> kAwqNibbles = {0, 4, 1, 5, 2, 6, 3, 7};

WeightFormat affine_format(int bits) { return bits <= 4 ? WeightFormat::kAffine4 : WeightFormat::kAffine8; }

// Element `index` of a little-endian stream of `bits`-bit numbers, whose words lie `word_stride` bytes apart.
int read_packed(const std::byte* words, size_t word_stride, int bits, int64_t index) {
  const int64_t word = index * bits / kWordBits;
  const auto shift = static_cast<int>(index * bits % kWordBits);
  uint64_t both = load_unaligned<uint32_t>(words + word * word_stride);
  if (shift + bits > kWordBits) both |= uint64_t{load_unaligned<uint32_t>(words + (word + 1) * word_stride)} << 32;
  return static_cast<int>(both >> shift & ((1U << bits) - 1));
}

// Makes the view's values from rows that are little-endian streams of `bits`-bit codes. Codes of 4 and 8 bits are used
// where they lie, and others are widened. A row must hold a multiple of 8 codes, which fill whole bytes at any width.
void set_codes(WeightView& view, ByteRows codes, int bits) {
  view.values = codes;
  const int wide_bits = value_bits(view.format);
  if (bits == wide_bits) return;
  const WritableRows wide = allocate_plane(view, &WeightView::values);
  for_row_ranges(view, [&](int first, int end) {
    for (int row = first; row < end; ++row) {
      for (int64_t octet = 0; octet < view.cols / 8; ++octet) {
        uint64_t from = 0;
        uint64_t to = 0;
        std::memcpy(&from, codes.row(row) + octet * bits, bits);
        for (int i = 0; i < 8; ++i) to |= (from >> i * bits & ((1U << bits) - 1)) << i * wide_bits;
        std::memcpy(wide.row<std::byte>(row) + octet * wide_bits, &to, wide_bits);
      }
    }
  });
}

// w = scale * (code - zero point), with unsigned codes.
struct ZeroPointMatrix {
  int bits = 0;
  int groups = 0;                 // In a row.
  int group_size = 0;             // The last group may be shorter.
  std::vector<int> column_group;  // Empty unless act-order has scattered the groups' columns.
  FloatType scale_type = FloatType::kF16;
  std::function<float(int row, int group)> scale;
  std::function<int(int row, int group)> zero_point;
  std::function<void(WeightView& view)> set_codes;
};

// A module may have a group size of its own, which only the number of its scales tells.
void set_groups(const MatrixRequest& request, int64_t groups, ZeroPointMatrix& matrix) {
  const int stated = request.quantization.group_size();
  const bool as_stated = stated > 0 && ceil_div<int64_t>(request.cols, stated) == groups;
  if (!as_stated && (groups < 1 || request.cols % groups != 0)) {
    fail("{}: the {} columns of {} do not divide into {} groups", request.tensors.source(), request.cols,
         request.module, groups);
  }
  matrix.groups = static_cast<int>(groups);
  matrix.group_size = as_stated ? std::min(stated, request.cols) : request.cols / matrix.groups;
}

// Most files that list each column's group list the plain order.
void read_column_groups(const MatrixRequest& request, const std::string& name, ZeroPointMatrix& matrix) {
  if (!request.tensors.has(name)) return;
  std::vector<int> groups(request.cols);
  const Tensor& tensor = request.tensors.take(name, {request.cols}, DType::kI32);
  std::memcpy(groups.data(), tensor.bytes.data(), tensor.bytes.size());
  if (std::ranges::count(groups, -1) == request.cols) return;  // compressed-tensors' mark for an order that is not set.
  bool in_order = true;
  for (int col = 0; col < request.cols; ++col) {
    if (groups[col] < 0 || groups[col] >= matrix.groups) {
      fail("{}: {} names group {}, but there are {}", request.tensors.source(), name, groups[col], matrix.groups);
    }
    in_order &= groups[col] == col / matrix.group_size;
  }
  if (!in_order) matrix.column_group = std::move(groups);
}

// The bits of a code, given that `count` of them are packed into `words`.
int bits_from_words(const MatrixRequest& request, int64_t words, int64_t count) {
  const int64_t bits = words * kWordBits / count;
  if (bits < 2 || bits > 8 || count % 8 != 0) {
    fail("{}: {} packs {} codes into {} words, which does not fit config.json", request.tensors.source(),
         request.module, count, words);
  }
  return static_cast<int>(bits);
}

// For groups that the kernels cannot take. The products are rounded as the formats' own kernels round them.
WeightView expand(const MatrixRequest& request, const ZeroPointMatrix& matrix) {
  warn_once(
      strformat("{}: weights {} are held in 16 bits", request.tensors.source(),
                matrix.column_group.empty() ? "whose groups are not a multiple of 16" : "quantized in act-order"));
  const FloatType type = matrix.scale_type == FloatType::kBf16 ? FloatType::kBf16 : FloatType::kF16;
  WeightView view{.format = plain_format(type), .rows = request.rows, .cols = request.cols};
  if (request.detail == WeightDetail::kShapes) return view;
  WeightView codes{.format = affine_format(matrix.bits), .rows = request.rows, .cols = request.cols};
  matrix.set_codes(codes);
  const bool nibbles = codes.format == WeightFormat::kAffine4;
  const WritableRows values = allocate_plane(view, &WeightView::values);
  for_row_ranges(view, [&](int first, int end) {
    std::vector<std::pair<float, int>> groups(matrix.groups);
    for (int row = first; row < end; ++row) {
      for (int i = 0; i < matrix.groups; ++i) groups[i] = {matrix.scale(row, i), matrix.zero_point(row, i)};
      const auto* bytes = reinterpret_cast<const uint8_t*>(codes.values.row(row));
      for (int col = 0; col < view.cols; ++col) {
        const auto [scale, zero] =
            groups[matrix.column_group.empty() ? col / matrix.group_size : matrix.column_group[col]];
        const float weight =
            scale * static_cast<float>((nibbles ? bytes[col / 2] >> col % 2 * 4 & 15 : bytes[col]) - zero);
        values.row<uint16_t>(row)[col] = type == FloatType::kF16 ? to_f16(weight) : to_bf16(weight);
      }
    }
  });
  return view;
}

// `symmetric` promises that every zero point is a power of two, so that the biases are exact in the scales' own type.
// Other biases need F32.
WeightView to_affine(const MatrixRequest& request, const ZeroPointMatrix& matrix, bool symmetric) {
  const int group_size = std::gcd(std::gcd(matrix.group_size, request.cols), kLargestGroupSize);
  if (!matrix.column_group.empty() || group_size < kLeastGroupSize) return expand(request, matrix);
  WeightView view{.format = affine_format(matrix.bits),
                  .rows = request.rows,
                  .cols = request.cols,
                  .group_size = group_size,
                  .scale_type = symmetric ? matrix.scale_type : FloatType::kF32};
  if (request.detail == WeightDetail::kShapes) return view;
  matrix.set_codes(view);
  const WritableRows scales = allocate_plane(view, &WeightView::scales);
  const WritableRows biases = allocate_plane(view, &WeightView::biases);
  for_row_ranges(view, [&](int first, int end) {
    for (int part = 0; part < view.cols / group_size; ++part) {
      const int group = part * group_size / matrix.group_size;
      for (int row = first; row < end; ++row) {
        const float scale = matrix.scale(row, group);
        const float bias = -scale * static_cast<float>(matrix.zero_point(row, group));
        store_float(view.scale_type, scale, scales.row<std::byte>(row), part);
        store_float(view.scale_type, bias, biases.row<std::byte>(row), part);
      }
    }
  });
  return view;
}

// Transposes a square of 8 x 8 nibbles, held as a word for each row.
void transpose_nibbles(std::array<uint32_t, 8>& words) {
  const auto swap_quarters = [&](int distance, uint32_t mask) {
    for (int i = 0; i < 8; ++i) {
      if ((i & distance) != 0) continue;
      const uint32_t difference = (words[i] >> 4 * distance ^ words[i + distance]) & mask;
      words[i] ^= difference << 4 * distance;
      words[i + distance] ^= difference;
    }
  };
  swap_quarters(4, 0x0000FFFF);
  swap_quarters(2, 0x00FF00FF);
  swap_quarters(1, 0x0F0F0F0F);
}

// `packed` is [cols, rows / 8].
void set_awq_codes(WeightView& view, ByteRows packed) {
  const WritableRows codes = allocate_plane(view, &WeightView::values);
  for_row_ranges(view, [&](int first, int end) {
    for (int word = 0; word < view.cols / 8; ++word) {
      for (int row = first; row < end; row += 8) {
        std::array<uint32_t, 8> square{};
        for (int i = 0; i < 8; ++i) square[i] = load_unaligned<uint32_t>(packed.row(word * 8 + i), row / 8);
        transpose_nibbles(square);
        for (int i = 0; i < 8; ++i) codes.row<uint32_t>(row + i)[word] = square[kAwqNibbles[i]];
      }
    }
  });
}

// `packed` is [cols * bits / 32, rows]: transposing its words gives each row as a stream of codes.
void set_gptq_codes(WeightView& view, ByteRows packed, int bits) {
  WeightView words{.format = WeightFormat::kF32, .rows = view.rows, .cols = view.cols * bits / kWordBits};
  const WritableRows streams = allocate_plane(words, &WeightView::values);
  for_row_ranges(view, [&](int first, int end) {
    for (int word = 0; word < words.cols; ++word) {
      for (int row = first; row < end; ++row) {
        streams.row<uint32_t>(row)[word] = load_unaligned<uint32_t>(packed.row(word), row);
      }
    }
  });
  add_owner(view, words.owner);
  set_codes(view, words.values, bits);
}

// Whether the words hold `bits`-bit fields that all equal `value`.
bool all_fields_equal(const Tensor& words, int bits, int value) {
  const auto fields = static_cast<int64_t>(words.bytes.size()) * 8 / bits;
  for (int64_t i = 0; i < fields; ++i) {
    if (read_packed(words.bytes.data(), sizeof(uint32_t), bits, i) != value) return false;
  }
  return true;
}

}  // namespace

WeightView read_mlx(const MatrixRequest& request) {
  TypedTensors& tensors = request.tensors;
  const std::string scales_name = request.module + ".scales";
  const AffineLayout layout = request.quantization.mlx_layout(
      request.module, {static_cast<int>(tensors.width(request.weight) * kWordBits / request.cols),
                       static_cast<int>(request.cols / std::max<int64_t>(tensors.width(scales_name), 1))});
  const Shape group_shape = with_last(request.shape, request.whole_groups(layout.group_size));
  const Shape code_shape = with_last(request.shape, int64_t{request.cols} * layout.bits / kWordBits);
  const Tensor& codes = tensors.take(request.weight, code_shape, DType::kU32);
  const Tensor& scales = tensors.take(scales_name, group_shape);
  const Tensor& biases = tensors.take(request.module + ".biases", group_shape, scales.type);
  WeightView view{.format = affine_format(layout.bits),
                  .rows = request.rows,
                  .cols = request.cols,
                  .group_size = layout.group_size,
                  .scale_type = tensors.wide_float_type(scales_name)};
  if (request.detail == WeightDetail::kShapes) return view;
  view.scales = rows_of(scales);
  view.biases = rows_of(biases);
  for (const Tensor* tensor : {&codes, &scales, &biases}) add_owner(view, tensor->owner);
  set_codes(view, rows_of(codes), layout.bits);
  return view;
}

// Both store the matrix transposed, with scales [groups, rows] and zero points packed along the rows. AWQ packs its
// codes along the rows too, and GPTQ along the columns.
WeightView read_awq_or_gptq(const MatrixRequest& request) {
  TypedTensors& tensors = request.tensors;
  const std::string& module = request.module;
  const Tensor& codes = tensors.take(module + ".qweight");
  const Tensor& scales = tensors.take(module + ".scales");
  if (request.shape.size() != 2 || codes.shape.size() != 2 || scales.shape.size() != 2) {
    fail("{}: {} must be a single matrix to be in AWQ or GPTQ", tensors.source(), module);
  }
  const bool awq = codes.shape[1] != request.rows;
  ZeroPointMatrix matrix{.bits = awq ? 4 : bits_from_words(request, codes.shape[0], request.cols),
                         .scale_type = tensors.wide_float_type(module + ".scales")};
  const int bits = matrix.bits;
  if (request.cols % 8 != 0 || (awq ? request.rows : request.cols) * int64_t{bits} % kWordBits != 0) {
    fail("{}: the codes of {} do not fill whole words", tensors.source(), module);
  }
  const int64_t row_words = ceil_div<int64_t>(int64_t{request.rows} * bits, kWordBits);
  tensors.take(module + ".qweight",
               awq ? Shape{request.cols, row_words} : Shape{int64_t{request.cols} * bits / kWordBits, request.rows},
               DType::kI32);
  set_groups(request, scales.shape[0], matrix);
  tensors.take(module + ".scales", {matrix.groups, request.rows});
  const Tensor& zeros = tensors.take(module + ".qzeros", {matrix.groups, row_words}, DType::kI32);
  read_column_groups(request, module + ".g_idx", matrix);
  tensors.skip_if_zero(module + ".bias");  // AutoGPTQ gives one to every module.

  const int zero_offset = !awq && request.quantization.zero_points_less_one() ? 1 : 0;
  matrix.scale = [plane = rows_of(scales), type = matrix.scale_type](int row, int group) {
    return load_float(type, plane.row(group), row);
  };
  matrix.zero_point = [=, plane = rows_of(zeros)](int row, int group) {
    const int field = awq ? row / 8 * 8 + kAwqNibbles[row % 8] : row;
    return (read_packed(plane.row(group), sizeof(uint32_t), bits, field) + zero_offset) & ((1 << bits) - 1);
  };
  matrix.set_codes = [=, packed = rows_of(codes)](WeightView& view) {
    awq ? set_awq_codes(view, packed) : set_gptq_codes(view, packed, bits);
  };
  return to_affine(request, matrix, all_fields_equal(zeros, bits, (1 << (bits - 1)) - zero_offset));
}

// The codes are signed. They come a byte each, or packed into words with half their range added, as do zero points.
WeightView read_compressed_integers(const MatrixRequest& request) {
  TypedTensors& tensors = request.tensors;
  const std::string& name = request.weight;
  const Tensor& codes = tensors.take(name);
  const bool packed = codes.type == DType::kI32;
  ZeroPointMatrix matrix{.bits = packed ? bits_from_words(request, tensors.width(name), request.cols) : 8,
                         .scale_type = tensors.wide_float_type(name + "_scale")};
  const int bits = matrix.bits;
  const int64_t row_words = ceil_div<int64_t>(int64_t{request.cols} * bits, kWordBits);
  tensors.take(name, packed ? with_last(request.shape, row_words) : request.shape);
  if (tensors.has(name + "_shape")) tensors.take(name + "_shape");

  const Tensor& scales = tensors.take(name + "_scale");
  const bool per_tensor = scales.bytes.size() == float_bytes(matrix.scale_type);
  set_groups(request, per_tensor ? 1 : tensors.width(name + "_scale"), matrix);
  const Shape group_shape = per_tensor ? scales.shape : with_last(request.shape, matrix.groups);
  tensors.take(name + "_scale", group_shape);
  read_column_groups(request, name + "_g_idx", matrix);
  const auto index_of = [per_tensor, groups = matrix.groups](int row, int group) {
    return per_tensor ? 0 : static_cast<size_t>(row) * groups + group;
  };
  matrix.scale = [=, data = scales.bytes.data(), type = matrix.scale_type](int row, int group) {
    return load_float(type, data, index_of(row, group));
  };

  const int middle = 1 << (bits - 1);
  const std::string zeros_name = name + "_zero_point";
  const bool symmetric = !tensors.has(zeros_name);
  if (symmetric) {
    matrix.zero_point = [=](int /*row*/, int /*group*/) { return middle; };
  } else if (tensors.take(zeros_name).type == DType::kI32) {
    // They are packed down the rows of each matrix.
    Shape shape = with_last(request.shape, matrix.groups);
    const int64_t matrix_rows = shape.end()[-2];
    const int64_t matrix_words = shape.end()[-2] = ceil_div<int64_t>(matrix_rows * bits, kWordBits);
    matrix.zero_point = [=, plane = rows_of(tensors.take(zeros_name, shape))](int row, int group) {
      const std::byte* first = plane.row(row / matrix_rows * matrix_words) + group * sizeof(uint32_t);
      return read_packed(first, plane.stride, bits, row % matrix_rows);
    };
  } else {
    matrix.zero_point = [=, data = tensors.take(zeros_name, group_shape, DType::kI8).bytes.data()](int row, int group) {
      return middle + load_unaligned<int8_t>(data, index_of(row, group));
    };
  }

  matrix.set_codes = [&](WeightView& view) {
    const ByteRows source = rows_of(codes);
    add_owner(view, codes.owner);
    if (packed) return set_codes(view, source, bits);
    const WritableRows shifted = allocate_plane(view, &WeightView::values);
    for_row_ranges(view, [&](int first, int end) {
      std::transform(source.row(first), source.row(end), shifted.row<std::byte>(first),
                     [](std::byte code) { return code ^ std::byte{0x80}; });
    });
  };
  return to_affine(request, matrix, symmetric);
}

}  // namespace stretto
