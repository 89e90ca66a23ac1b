#include "backend/cuda/matmul/repack.h"

#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backend/cuda/matmul/weight_formats.cuh"
#include "base/dequantize.h"
#include "base/error.h"
#include "base/floats.h"

namespace stretto::cuda {
namespace {

constexpr int kThreads = 256;
constexpr size_t kUploadBytes = 8 << 20;  // A view goes up in pieces of about this size.

// Published block FP8 has one scale for 128 rows. Sharing it among four pairs of them is enough to make it cheap.
constexpr int kSharedScaleShift = 2;
constexpr int kSharedScaleRows = 2 << kSharedScaleShift;

// Some rows of a WeightView on the device, and where they go.
struct Piece {
  WeightFormat format;
  int group_size;
  FloatType scale_type;
  ByteRows values;
  ByteRows scales;
  ByteRows biases;
  float global_scale;
  int first_row;  // Among the packed rows.
  int row_step;
};

__device__ uint32_t read_bytes(const ByteRows& plane, int row, int index, int size) {
  const std::byte* first = plane.data + row * plane.stride + static_cast<size_t>(index) * size;
  uint32_t bits = 0;
  for (int i = 0; i < size; ++i) bits |= static_cast<uint32_t>(first[i]) << 8 * i;
  return bits;
}

__device__ float from_e4m3(uint32_t code) {
  return __uint_as_float((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120F;
}

__device__ float from_e2m1(uint32_t code) { return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126F; }

__device__ float read_float(const ByteRows& plane, FloatType type, int row, int index) {
  switch (type) {
    case FloatType::kBf16: return low_bf16(read_bytes(plane, row, index, 2));
    case FloatType::kF16: return __half2float(__ushort_as_half(read_bytes(plane, row, index, 2)));
    case FloatType::kF32: return __uint_as_float(read_bytes(plane, row, index, 4));
    default: return from_e4m3(read_bytes(plane, row, index, 1));
  }
}

__device__ uint32_t read_code(const Piece& piece, int row, int column) {
  if (value_bits(piece.format) == 8) {
    return read_bytes(piece.values, row, column, 1);
  }
  return read_bytes(piece.values, row, column / 2, 1) >> column % 2 * 4 & 0xF;
}

__device__ float read_scale(const Piece& piece, int row, int column) {
  return read_float(piece.scales, piece.scale_type, row, column / piece.group_size);
}

__device__ float read_bias(const Piece& piece, int row, int column) {
  return read_float(piece.biases, piece.scale_type, row, column / piece.group_size);
}

__device__ float read_weight(const Piece& piece, int row, int column) {
  switch (piece.format) {
    case WeightFormat::kBf16: return read_float(piece.values, FloatType::kBf16, row, column);
    case WeightFormat::kF16: return read_float(piece.values, FloatType::kF16, row, column);
    case WeightFormat::kF32: return read_float(piece.values, FloatType::kF32, row, column);
    case WeightFormat::kFp8: return from_e4m3(read_code(piece, row, column)) * read_scale(piece, row, column);
    case WeightFormat::kNvfp4:
      return from_e2m1(read_code(piece, row, column)) * read_scale(piece, row, column) * piece.global_scale;
    default: return fmaf(read_code(piece, row, column), read_scale(piece, row, column), read_bias(piece, row, column));
  }
}

// Sums are divided by their group's scale. So a group whose scale is 0, or so small that they could overflow, gets
// weights of 0 and a scale of 1.
__device__ bool is_empty_group(const Piece& piece, Packing packing, int row, int column) {
  if (!scales_sums(packing)) return false;
  return fabsf(read_scale(piece, row, column)) <= (packing == Packing::kBlockFp8 ? 0x1p-64F : 0x1p-25F);
}

// The word that `decode_pair` takes for the columns from `column` on.
__device__ uint32_t scale_word(const Piece& piece, const PackedMatrix& matrix, int row, int column, bool odd_row) {
  if (matrix.packing == Packing::kNvfp4) {
    const float next = column + 16 < matrix.inputs ? read_scale(piece, row, column + 16) : 0.0F;
    return pack_bf16(ldexpf(read_scale(piece, row, column), kE2m1Exponent - kDeferredExponent),
                     ldexpf(next, kE2m1Exponent - kDeferredExponent));
  }
  const bool empty = is_empty_group(piece, matrix.packing, row, column);
  const float scale = empty ? 1.0F : read_scale(piece, row, column);
  if (matrix.packing == Packing::kBlockFp8) return __float_as_uint(scale);
  const float bias = empty ? 0.0F : read_bias(piece, row, column);
  if (matrix.packing == Packing::kZeroPoint4) {
    return __half_as_ushort(__float2half(scale)) | pack_bf16(0, ldexpf(bias / scale, -kDeferredExponent));
  }
  if (matrix.f16_scales) return __half_as_ushort(__float2half(scale)) | __half_as_ushort(__float2half(bias)) << 16;
  const int code_shift = matrix.packing == Packing::kAffine4 && odd_row ? 4 : 0;
  return pack_bf16(ldexpf(scale, kIntegerExponent - kDeferredExponent - code_shift), ldexpf(bias, -kDeferredExponent));
}

// A thread for each two columns of a row. `data` starts as zeros.
__global__ void repack_kernel(Piece piece, PackedMatrix matrix, std::byte* data, float* row_scales) {
  const int source_row = blockIdx.x;
  const int column = 2 * (blockIdx.y * kThreads + threadIdx.x);
  if (column >= matrix.inputs) return;
  const bool whole_pair = column + 1 < matrix.inputs;
  const int packed_row = piece.first_row + source_row * piece.row_step;
  const int64_t block_index = static_cast<int64_t>(packed_row / kTileRows) * matrix.blocks + column / kBlockColumns;
  std::byte* block = data + block_index * matrix.block_bytes;
  const int row = packed_row % kTileRows;
  const int chunk = column % kBlockColumns / 8;
  const int lane = column % 8 / 2;

  if (matrix.packing == Packing::kBf16) {
    const float second = whole_pair ? read_weight(piece, source_row, column + 1) : 0.0F;
    reinterpret_cast<uint32_t*>(block + swizzled(operand_row(row), chunk))[lane] =
        pack_bf16(read_weight(piece, source_row, column), second);
    return;
  }

  const uint32_t first = read_code(piece, source_row, column);
  const uint32_t second = whole_pair ? read_code(piece, source_row, column + 1) : 0;
  const bool nibbles = code_bits(matrix.packing) == 4;
  const int index = chunk % 2 * 2 + row % 2;
  const int word = code_word(matrix.packing, chunk / 2, index);
  const uint32_t bits = nibbles ? (first | second << 16) << 4 * index
                                : (first | second << 8) << 16 * (is_fp8(matrix.packing) ? index / 2 : index % 2);
  auto* codes = reinterpret_cast<uint32_t*>(block + word / 4 * kCodePlaneBytes) + (row / 2 * 4 + lane) * 4 + word % 4;
  if (!is_empty_group(piece, matrix.packing, source_row, column)) atomicOr(codes, bits);

  const bool first_to_share = row / 2 % (1 << matrix.scale_shift) == 0;
  if (matrix.scale_words > 0 && column % (kBlockColumns / matrix.scale_words) == 0 && first_to_share) {
    std::byte* plane = block + code_bytes(matrix.packing) + chunk * matrix.scale_words / 8 * kScalePlaneBytes;
    reinterpret_cast<uint32_t*>(plane)[(row / 2 >> matrix.scale_shift) * 2 + row % 2] =
        scale_word(piece, matrix, source_row, column, row % 2 == 1);
  }
  if (column == 0) {
    const float global_scale = matrix.packing == Packing::kNvfp4 ? piece.global_scale : 1.0F;
    row_scales[packed_row] = matrix.packing == Packing::kFp8        ? read_scale(piece, source_row, 0)
                             : matrix.packing == Packing::kBlockFp8 ? 1.0F
                                                                    : ldexpf(global_scale, kDeferredExponent);
  }
}

// The narrowest packing that holds both.
Packing common_packing(Packing a, Packing b) {
  if (a == b) return a;
  if (is_fp8(a) && is_fp8(b)) return Packing::kBlockFp8;
  if (!is_affine(a) || !is_affine(b)) return Packing::kBf16;
  return a == Packing::kAffine8By16 || b == Packing::kAffine8By16 ? Packing::kAffine8By16 : Packing::kAffine8;
}

int count_rows(const std::vector<WeightView>& views) {
  int rows = 0;
  for (const WeightView& view : views) rows += view.rows;
  return rows;
}

// Whether each run of kSharedScaleRows rows has the scales of its first.
bool shares_scales(const WeightView& view) {
  if (view.rows % kSharedScaleRows != 0) return false;
  const size_t bytes = ceil_div(view.cols, view.group_size) * float_bytes(view.scale_type);
  for (int row = 0; row < view.rows; ++row) {
    if (std::memcmp(view.scales.row(row), view.scales.row(row - row % kSharedScaleRows), bytes) != 0) return false;
  }
  return true;
}

// Whether a 4-bit view has groups of kGroupColumns, in each of which some code stands for exactly 0.
bool has_zero_points(const WeightView& view) {
  if (view.group_size % kGroupColumns != 0) return false;
  for (int row = 0; row < view.rows; ++row) {
    for (int group = 0; group < ceil_div(view.cols, view.group_size); ++group) {
      const float scale = load_float(view.scale_type, view.scales.row(row), group);
      const float bias = load_float(view.scale_type, view.biases.row(row), group);
      const float code = bias == 0 ? 0 : -bias / scale;
      if (!(code >= 0 && code <= 15) || code != static_cast<float>(static_cast<int>(code))) return false;
    }
  }
  return true;
}

PackedMatrix plan_layout(std::span<const MatrixSource* const> sources) {
  STRETTO_CHECK(!sources.empty() && !sources.front()->parts.empty());
  const MatrixSource& first = *sources.front();
  PackedMatrix matrix{.outputs = count_rows(first.parts),
                      .inputs = first.parts.front().cols,
                      .packing = packing_of(first.parts.front()),
                      .gated = !first.gate_parts.empty(),
                      .activation = first.activation};
  bool whole_block_groups = true;
  std::vector<WeightView> all_views;
  for (const MatrixSource* source : sources) {
    STRETTO_CHECK(count_rows(source->parts) == matrix.outputs);
    STRETTO_CHECK(count_rows(source->gate_parts) == (matrix.gated ? matrix.outputs : 0));
    for (const auto* views : {&source->parts, &source->gate_parts}) {
      for (const WeightView& view : *views) {
        STRETTO_CHECK(view.cols == matrix.inputs);
        matrix.f16_scales |= is_affine(packing_of(view)) && view.scale_type != FloatType::kBf16;
        whole_block_groups &= view.group_size % kBlockColumns == 0;
        matrix.packing = common_packing(matrix.packing, packing_of(view));
        all_views.push_back(view);
      }
    }
  }
  if (matrix.packing == Packing::kAffine4 && matrix.f16_scales && std::ranges::all_of(all_views, has_zero_points)) {
    matrix.packing = Packing::kZeroPoint4;
  }
  if (matrix.packing == Packing::kBlockFp8 && std::ranges::all_of(all_views, shares_scales)) {
    matrix.scale_shift = kSharedScaleShift;
  }
  if (is_affine(matrix.packing)) matrix.scale_words = whole_block_groups ? 1 : 2;
  if (matrix.packing == Packing::kNvfp4) matrix.scale_words = 2;
  if (scales_sums(matrix.packing)) matrix.scale_words = 1;
  if (matrix.packing == Packing::kAffine8By16) {
    matrix.scale_words = kBlockSteps;
    matrix.f16_scales = true;
  }
  matrix.tiles = ceil_div(matrix.outputs * (matrix.gated ? 2 : 1), kTileRows);
  matrix.blocks = ceil_div(matrix.inputs, kBlockColumns);
  matrix.block_bytes = code_bytes(matrix.packing) + (matrix.scale_words * kScalePlaneBytes >> matrix.scale_shift);
  return matrix;
}

// Copies the bytes that the rows span, which are few if the rows overlap.
ByteRows upload_rows(Queue& queue, Workspace& workspace, const ByteRows& plane, int first, int rows, size_t row_bytes) {
  const size_t extent = (rows - 1) * plane.stride + row_bytes;
  auto* copy = workspace.take<std::byte>(extent);
  check(cudaMemcpyAsync(copy, plane.row(first), extent, cudaMemcpyHostToDevice, queue.stream()), "upload weights");
  return {copy, plane.stride};
}

void repack_view(Queue& queue, const WeightView& view, const PackedMatrix& matrix, int first_row) {
  const bool affine = view.format == WeightFormat::kAffine4 || view.format == WeightFormat::kAffine8;
  const bool scaled = is_quantized(view.format);
  const int group_size = scaled ? view.group_size : view.cols;
  const size_t scale_bytes = ceil_div(view.cols, group_size) * float_bytes(view.scale_type);
  const size_t value_bytes = ceil_div(view.cols * value_bits(view.format), 8);
  const int row_step = matrix.gated ? 2 : 1;
  const int piece_rows = static_cast<int>(kUploadBytes / std::max<size_t>(view.values.stride, 1)) + 1;
  for (int first = 0; first < view.rows; first += piece_rows) {
    Workspace workspace(queue);
    const int rows = std::min(piece_rows, view.rows - first);
    const Piece piece{
        .format = view.format,
        .group_size = group_size,
        .scale_type = view.scale_type,
        .values = upload_rows(queue, workspace, view.values, first, rows, value_bytes),
        .scales = scaled ? upload_rows(queue, workspace, view.scales, first, rows, scale_bytes) : ByteRows{},
        .biases = affine ? upload_rows(queue, workspace, view.biases, first, rows, scale_bytes) : ByteRows{},
        .global_scale = view.global_scale,
        .first_row = first_row + first * row_step,
        .row_step = row_step};
    repack_kernel<<<dim3(rows, ceil_div(view.cols, 2 * kThreads)), kThreads, 0, queue.stream()>>>(
        piece, matrix, const_cast<std::byte*>(matrix.data), const_cast<float*>(matrix.row_scales));
    check(cudaGetLastError(), "repack weights");
  }
}

}  // namespace

// Groups that the kernels have no layout for are expanded to BF16.
Packing packing_of(const WeightView& view) {
  switch (view.format) {
    case WeightFormat::kAffine4:
    case WeightFormat::kAffine8:
      if (view.group_size % 32 != 0) return view.group_size % 16 == 0 ? Packing::kAffine8By16 : Packing::kBf16;
      return view.format == WeightFormat::kAffine4 ? Packing::kAffine4 : Packing::kAffine8;
    case WeightFormat::kFp8:
      if (view.group_size >= view.cols) return Packing::kFp8;
      return view.group_size % kGroupColumns == 0 ? Packing::kBlockFp8 : Packing::kBf16;
    case WeightFormat::kNvfp4: return Packing::kNvfp4;
    default: return Packing::kBf16;
  }
}

PackedWeights repack(Queue& queue, std::span<const MatrixSource* const> sources) {
  PackedWeights weights{.matrix = plan_layout(sources)};
  PackedMatrix& matrix = weights.matrix;
  const size_t tiles = sources.size() * matrix.tiles;
  const size_t data_bytes = tiles * matrix.blocks * matrix.block_bytes;
  const bool scaled = matrix.packing != Packing::kBf16;
  weights.bytes = data_bytes + (scaled ? tiles * kTileRows * sizeof(float) : 0);
  weights.memory = allocate_device(weights.bytes);
  matrix.data = weights.memory.get();
  if (scaled) matrix.row_scales = reinterpret_cast<const float*>(matrix.data + data_bytes);
  check(cudaMemsetAsync(weights.memory.get(), 0, weights.bytes, queue.stream()), "clear memory");

  const auto repack_views = [&](const std::vector<WeightView>& views, int row) {
    for (const WeightView& view : views) {
      repack_view(queue, view, matrix, row);
      row += view.rows * (matrix.gated ? 2 : 1);
    }
  };
  for (size_t i = 0; i < sources.size(); ++i) {
    const int first_row = static_cast<int>(i) * matrix.tiles * kTileRows;
    repack_views(sources[i]->gate_parts, first_row);
    repack_views(sources[i]->parts, first_row + (matrix.gated ? 1 : 0));
  }
  check(cudaStreamSynchronize(queue.stream()), "repack weights");
  return weights;
}

}  // namespace stretto::cuda
