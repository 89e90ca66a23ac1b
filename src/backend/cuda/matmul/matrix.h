// Weights on the device.
//
// A matrix is cut into tiles of 128 rows, and a tile into blocks of 64 columns, padded with zeros. A block is one run
// of bytes, laid out as the kernels want it in shared memory (see weight_formats.cuh), and a tile's blocks follow one
// another. A gated matrix alternates gate rows and value rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "backend/buffer.h"
#include "backend/ops.h"

namespace stretto::cuda {

inline constexpr int kTileRows = 128;
inline constexpr int kBlockColumns = 64;
inline constexpr int kGroupColumns = 128;  // Of the packings that scale their sums, and of FP8 arithmetic.
inline constexpr int kGroupBlocks = kGroupColumns / kBlockColumns;

enum class Packing : uint8_t {
  kBf16,
  kFp8,       // One scale for each row.
  kBlockFp8,  // One scale for each 128 columns of a row.
  kAffine4,   // A scale and a bias for each 32 or 64 columns.
  kAffine8,
  kAffine8By16,  // A scale and a bias for each 16 columns, always in F16.
  kZeroPoint4,   // An F16 scale and an integer zero point for each 128 columns, as in AWQ and GPTQ.
  kNvfp4,
};

// Whether the tensor cores get the exact codes, and the groups' scales go onto the sums.
constexpr bool scales_sums(Packing packing) { return packing == Packing::kBlockFp8 || packing == Packing::kZeroPoint4; }

constexpr bool is_fp8(Packing packing) { return packing == Packing::kFp8 || packing == Packing::kBlockFp8; }

constexpr bool is_affine(Packing packing) {
  return packing == Packing::kAffine4 || packing == Packing::kAffine8 || packing == Packing::kAffine8By16;
}

constexpr int code_bits(Packing packing) {
  if (packing == Packing::kBf16) return 16;
  return packing == Packing::kAffine4 || packing == Packing::kZeroPoint4 || packing == Packing::kNvfp4 ? 4 : 8;
}

// What a kernel needs to know of a matrix, or of several of one shape that follow one another.
struct PackedMatrix {
  const std::byte* data = nullptr;
  const float* row_scales = nullptr;  // A factor on each row of each tile; null for kBf16.
  int outputs = 0;
  int inputs = 0;
  int tiles = 0;
  int blocks = 0;  // In a tile.
  int block_bytes = 0;
  int scale_words = 0;  // In a block, for each row.
  int scale_shift = 0;  // With kBlockFp8, each 2^this pairs of rows share one pair of words.
  int splits = 1;       // Every matmul sums this many runs of blocks on their own, and then adds them in order.
  Packing packing = Packing::kBf16;
  bool f16_scales = false;  // Affine scales and biases that BF16 would round; slower to decode.
  bool gated = false;
  Activation activation = Activation::kIdentity;
};

struct PackedWeights {
  PackedMatrix matrix;
  Buffer memory;
  size_t bytes = 0;
};

// Stacked parts of different formats are packed apart, so that none is widened. Each section has its own launch.
class DeviceMatrix final : public Matrix {
 public:
  DeviceMatrix(int outputs, std::vector<PackedWeights> sections)
      : Matrix(outputs, sections.front().matrix.inputs), sections_(std::move(sections)) {}

  size_t bytes() const override {
    size_t total = 0;
    for (const PackedWeights& section : sections_) total += section.bytes;
    return total;
  }
  const std::vector<PackedWeights>& sections() const { return sections_; }

 private:
  std::vector<PackedWeights> sections_;
};

// The weights of a matrix of one format, as embedding tables and heads are.
const PackedMatrix& packed(const Matrix& matrix);

}  // namespace stretto::cuda
