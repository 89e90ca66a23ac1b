// Weights on the device.
//
// A matrix is cut into tiles of 128 rows, and a tile into blocks of 64 columns, padded with zeros. A block is one run
// of bytes, laid out as the kernels want it in shared memory (see weight_formats.cuh), and a tile's blocks follow one
// another. A gated matrix alternates gate rows and value rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "backend/buffer.h"
#include "backend/ops.h"

namespace stretto::cuda {

inline constexpr int kTileRows = 128;
inline constexpr int kBlockColumns = 64;

enum class Packing : uint8_t { kBf16, kFp8, kAffine4, kAffine8, kNvfp4 };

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

class DeviceMatrix final : public Matrix {
 public:
  explicit DeviceMatrix(PackedWeights weights)
      : Matrix(weights.matrix.outputs, weights.matrix.inputs), weights_(std::move(weights)) {}

  size_t bytes() const override { return weights_.bytes; }
  const PackedMatrix& packed() const { return weights_.matrix; }

 private:
  PackedWeights weights_;
};

inline const PackedMatrix& packed(const Matrix& matrix) { return static_cast<const DeviceMatrix&>(matrix).packed(); }

}  // namespace stretto::cuda
