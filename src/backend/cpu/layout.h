// How weights, activations and the KV cache lie in memory for the kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backend/attention.h"
#include "backend/cpu/memory.h"
#include "base/dequantize.h"
#include "base/floats.h"

namespace stretto::cpu {

// Weights are cut into strips of outputs. A strip is stored transposed, as blocks of input columns one after another,
// so that a lane of a vector holds one output and its sum runs over the columns in order:
//
//   BF16, F16, F32, FP8   [16 columns][64 outputs]
//   FP8 in groups         [128 columns][64 outputs], then 64 F32 scales
//   NVFP4                 [2][64 outputs] words of 8 codes, then 64 scales
//   affine                [group / columns per word][64 outputs] words of 4 or 8 codes, then 64 scales and 64 biases
//
// Sixteen 6-bit codes take three words: twelve lie in the low bits of their bytes, and the other four in the top bits.
// FP8 and NVFP4 strips end with 64 F32 factors for the finished sums. Missing columns and outputs are zero.
inline constexpr int kStripOutputs = 64;
inline constexpr int kFloatBlockColumns = 16;
inline constexpr int kFp8GroupColumns = 128;
inline constexpr int kWordRowBytes = 4 * kStripOutputs;

constexpr bool is_affine(WeightFormat format) {
  return format == WeightFormat::kAffine4 || format == WeightFormat::kAffine8;
}

constexpr bool has_output_factors(WeightFormat format) {
  return format == WeightFormat::kFp8 || format == WeightFormat::kNvfp4;
}

struct StripLayout {
  WeightFormat format = WeightFormat::kBf16;
  FloatType scale_type = FloatType::kBf16;
  int columns = 0;
  int block_columns = kFloatBlockColumns;

  // Set for an affine strip whose every bias is -zero_point * scale, as in symmetric formats. It stores no biases.
  std::optional<float> zero_point;

  // Set for a kAffine8 strip whose codes are all below 64, as those of 5-bit and 6-bit formats are.
  bool six_bit_codes = false;

  constexpr bool is_grouped_fp8() const { return format == WeightFormat::kFp8 && block_columns == kFp8GroupColumns; }
  constexpr int code_bits() const { return six_bit_codes ? 6 : value_bits(format); }
  constexpr int blocks() const { return ceil_div(columns, block_columns); }
  constexpr int code_bytes() const { return block_columns * code_bits() / 8 * kStripOutputs; }  // Of a block.
  constexpr int block_bytes() const {
    const bool has_scales = is_affine(format) || format == WeightFormat::kNvfp4 || is_grouped_fp8();
    const int planes = is_affine(format) && !zero_point ? 2 : has_scales ? 1 : 0;
    return code_bytes() + planes * static_cast<int>(float_bytes(scale_type)) * kStripOutputs;
  }
  constexpr size_t factors_offset() const { return static_cast<size_t>(blocks()) * block_bytes(); }
  constexpr size_t bytes() const { return factors_offset() + (has_output_factors(format) ? kWordRowBytes : 0); }
};

struct Strip {
  StripLayout layout;
  const std::byte* data = nullptr;
};

// Activations are cut into pieces of 16 columns, and the rows that share a register tile are interleaved piece by
// piece. For affine weights they are rounded to 8 bits in runs of 16, 32 or 64 columns, each with a scale of its own.
enum class InputForm : uint8_t { kFloat, kInt8By16, kInt8By32, kInt8By64 };
inline constexpr int kInputForms = 4;
inline constexpr int kPieceColumns = kFloatBlockColumns;

struct FloatPiece {
  float values[kPieceColumns];
};

// A run is its pieces of codes, and then one piece with its totals.
union Int8Piece {
  int8_t codes[kPieceColumns];
  struct {
    float scale;
    float code_sum;
  } totals;
};

constexpr int run_columns(InputForm form) {
  return form == InputForm::kInt8By64 ? 64 : form == InputForm::kInt8By32 ? 32 : 16;
}

constexpr int row_pieces(InputForm form, int columns) {
  return ceil_div(columns, kPieceColumns) + (form == InputForm::kFloat ? 0 : columns / run_columns(form));
}

constexpr size_t input_row_bytes(InputForm form, int columns) {
  return row_pieces(form, columns) * (form == InputForm::kFloat ? sizeof(FloatPiece) : sizeof(Int8Piece));
}

// In a page, each KV head has its keys and then its values, in panels as wide as the kernels' register tile: keys as
// [kPageSlots / panel][head_size][panel], and values as [padded_size / panel][kPageSlots][panel].
struct HeadLayout {
  static constexpr int kMaxPanel = 32;

  int head_size = 0;
  FloatType type = FloatType::kF32;  // Or kF16.

  constexpr int padded_size() const { return round_up(head_size, kMaxPanel); }
  constexpr size_t bytes() const { return float_bytes(type) * kPageSlots * (head_size + padded_size()); }
};

}  // namespace stretto::cpu
