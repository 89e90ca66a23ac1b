// How weights, activations and the KV cache lie in memory for the kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/attention.h"
#include "backend/cpu/memory.h"
#include "base/dequantize.h"
#include "base/floats.h"

namespace stretto::cpu {

// Weights are cut into strips of outputs. A strip is stored transposed, as blocks of input columns one after another,
// so that a lane of a vector holds one output and its sum runs over the columns in order:
//
//   BF16, F16, F32, FP8   [16 columns][64 outputs]
//   NVFP4                 [2][64 outputs] words of 8 codes, then 64 scales
//   affine                [group / columns per word][64 outputs] words of 4 or 8 codes, then 64 scales and 64 biases
//
// FP8 and NVFP4 strips end with 64 F32 factors for the finished sums. Missing columns and outputs are zero.
inline constexpr int kStripOutputs = 64;
inline constexpr int kFloatBlockColumns = 16;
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

  constexpr int blocks() const { return ceil_div(columns, block_columns); }
  constexpr int code_bytes() const { return block_columns * value_bits(format) / 8 * kStripOutputs; }  // Of a block.
  constexpr int block_bytes() const {
    const int planes = is_affine(format) ? 2 : format == WeightFormat::kNvfp4 ? 1 : 0;
    return code_bytes() + planes * static_cast<int>(float_bytes(scale_type)) * kStripOutputs;
  }
  constexpr size_t factors_offset() const { return static_cast<size_t>(blocks()) * block_bytes(); }
  constexpr size_t bytes() const { return factors_offset() + (has_output_factors(format) ? kWordRowBytes : 0); }
};

struct Strip {
  StripLayout layout;
  const std::byte* data = nullptr;
};

// Activations are cut into runs of columns, and the rows that share a register tile are interleaved run by run.
enum class InputForm : uint8_t { kFloat, kInt8By32, kInt8By64 };
inline constexpr int kInputForms = 3;

struct FloatRun {
  float values[kFloatBlockColumns];
};

struct Int8Run {
  int8_t codes[64];
  float scale;
  float code_sum;
};

constexpr int run_columns(InputForm form) {
  return form == InputForm::kFloat ? kFloatBlockColumns : form == InputForm::kInt8By32 ? 32 : 64;
}

constexpr size_t input_row_bytes(InputForm form, int columns) {
  return ceil_div(columns, run_columns(form)) * (form == InputForm::kFloat ? sizeof(FloatRun) : sizeof(Int8Run));
}

// In a page, each KV head has its keys and then its values, all F32, in panels as wide as the kernels' register tile:
// keys as [kPageSlots / panel][head_size][panel], and values as [padded_size / panel][kPageSlots][panel].
struct HeadLayout {
  static constexpr int kMaxPanel = 32;

  int head_size = 0;

  constexpr int padded_size() const { return round_up(head_size, kMaxPanel); }
  constexpr size_t bytes() const { return sizeof(float) * kPageSlots * (head_size + padded_size()); }
};

}  // namespace stretto::cpu
