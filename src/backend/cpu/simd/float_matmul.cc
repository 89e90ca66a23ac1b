// MatmulRunner with weights that are widened to F32 in registers.
#include <algorithm>
#include <cmath>
#include <cstring>

// clang-format off
#include "backend/cpu/simd/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/float_matmul.cc"
#include <hwy/foreach_target.h>
#include "backend/cpu/simd/strip_walk.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace stretto::cpu::HWY_NAMESPACE {
namespace {

// The E2M1 codes in the low four bits of each word.
HWY_INLINE Floats decode_e2m1(Words codes) {
  HWY_ALIGN static constexpr float kValues[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  if constexpr (kLanes == 16) {
    return hn::TableLookupLanes(load(kValues), hn::IndicesFromVec(kF32, codes & hn::Set(kU32, 15)));
  }
  const auto indices = hn::IndicesFromVec(kF32, codes & hn::Set(kU32, 7));
  const Floats magnitudes = kLanes == 8 ? hn::TableLookupLanes(load(kValues), indices)
                                        : hn::TwoTablesLookupLanes(load(kValues), load(kValues + 4), indices);
  return hn::CopySignToAbs(magnitudes, hn::BitCast(kF32, hn::ShiftLeft<28>(codes)));
}

// Reads Vectors vectors of outputs from a block, column by column. The strip's output factors are left out.
template <WeightFormat Format, int Vectors>
class BlockReader {
 public:
  static constexpr StripLayout kLayout{Format, FloatType::kE4m3};

  HWY_INLINE BlockReader(const std::byte* block, int output)
      : codes_(block + output * (Format == WeightFormat::kNvfp4 ? 4 : value_bits(Format) / 8)) {
    if constexpr (Format == WeightFormat::kNvfp4) {
      STRETTO_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        scales_[v] = load_as_floats(FloatType::kE4m3, block + kLayout.code_bytes(), output + v * kLanes);
      }
    }
  }

  // Shifts are cheaper by a constant.
  template <class Body>
  static HWY_INLINE void for_each_column(const Body& body) {
    constexpr int kTogether = Format == WeightFormat::kNvfp4 ? 8 : 1;
    for (int first = 0; first < kFloatBlockColumns / kTogether; ++first) {
      STRETTO_UNROLL
      for (int i = 0; i < kTogether; ++i) body(first * kTogether | i);
    }
  }

  HWY_INLINE Floats read(int column, int vector) const {
    const int index = column * kStripOutputs + vector * kLanes;
    if constexpr (Format == WeightFormat::kBf16) {
      const Words pair = load_words(codes_ + 2 * (index - vector % 2 * kLanes));
      return hn::BitCast(kF32, vector % 2 == 0 ? hn::ShiftLeft<16>(pair) : pair & hn::Set(kU32, 0xFFFF0000));
    } else if constexpr (Format == WeightFormat::kNvfp4) {
      const Words codes = load_words(codes_ + (column >> 3) * kWordRowBytes + 4 * vector * kLanes);
      return decode_e2m1(hn::ShiftRightSame(codes, 4 * (column & 7))) * scales_[vector];
    } else {
      constexpr FloatType kType = Format == WeightFormat::kF16   ? FloatType::kF16
                                  : Format == WeightFormat::kFp8 ? FloatType::kE4m3
                                                                 : FloatType::kF32;
      return load_as_floats(kType, codes_, index);
    }
  }

 private:
  const std::byte* codes_;
  Floats scales_[Vectors];
};

template <WeightFormat Format>
struct FloatTile : TileDefaults {
  using Run = FloatRun;
  static constexpr int kMaxHeight = Format == WeightFormat::kNvfp4 ? 4 : kTileRows;

  template <int Height>
  static HWY_NOINLINE HWY_FLATTEN void run(const TileWork<FloatRun>& work) {
    constexpr int kVectors = tile_vectors(Height + (Format == WeightFormat::kNvfp4 ? 3 : 1));
    constexpr int kWidth = kVectors * kLanes;
    using Reader = BlockReader<Format, kVectors>;
    constexpr int kBlockBytes = Reader::kLayout.block_bytes();
    Prefetcher<kBlockBytes / kFloatBlockColumns * kWidth / kStripOutputs> prefetcher(
        work, work.blocks * kFloatBlockColumns * (kStripOutputs / kWidth));

    for (int output = 0; output < kStripOutputs; output += kWidth) {
      float* const memory = work.sums + output;
      Floats sums[Height][kVectors];
      STRETTO_UNROLL
      for (int r = 0; r < Height; ++r) {
        STRETTO_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = work.resumed ? load(memory + r * kStripOutputs + v * kLanes) : hn::Zero(kF32);
        }
      }
      for (int block = 0; block < work.blocks; ++block) {
        const Reader reader(work.weights + block * kBlockBytes, output);
        const FloatRun* x = work.input + block * Height;
        Reader::for_each_column([&](int column) HWY_ATTR {
          prefetcher.step();
          Floats weights[kVectors];
          STRETTO_UNROLL
          for (int v = 0; v < kVectors; ++v) weights[v] = reader.read(column, v);
          STRETTO_UNROLL
          for (int r = 0; r < Height; ++r) {
            const Floats value = splat(x[r].values[column]);
            STRETTO_UNROLL
            for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(value, weights[v], sums[r][v]);
          }
        });
      }
      STRETTO_UNROLL
      for (int r = 0; r < Height; ++r) {
        STRETTO_UNROLL
        for (int v = 0; v < kVectors; ++v) store(sums[r][v], memory + r * kStripOutputs + v * kLanes);
      }
    }
  }
};

// For many rows, a format that is costly to decode is widened once, a chunk at a time. The bits are the same.
template <WeightFormat Format>
class WideningTile : public FloatTile<WeightFormat::kF32> {
 public:
  static int chunk_blocks(int /*block_bytes*/) { return kBlocks; }

  HWY_FLATTEN const std::byte* prepare_chunk(const std::byte* weights, int blocks) {
    using Reader = BlockReader<Format, 2>;
    for (int block = 0; block < blocks; ++block) {
      for (int output = 0; output < kStripOutputs; output += kPanel) {
        const Reader reader(weights + block * Reader::kLayout.block_bytes(), output);
        Reader::for_each_column([&](int column) HWY_ATTR {
          store(reader.read(column, 0), widened_[block][column] + output);
          store(reader.read(column, 1), widened_[block][column] + output + kLanes);
        });
      }
    }
    return reinterpret_cast<const std::byte*>(widened_);
  }

 private:
  static constexpr int kBlocks = 6;

  HWY_ALIGN float widened_[kBlocks][kFloatBlockColumns][kStripOutputs];
};

// Calls body(the format as a constant), unless it is affine.
template <class Body>
HWY_INLINE void with_float_format(WeightFormat format, const Body& body) {
  if (format == WeightFormat::kBf16) body(std::integral_constant<WeightFormat, WeightFormat::kBf16>());
  if (format == WeightFormat::kF16) body(std::integral_constant<WeightFormat, WeightFormat::kF16>());
  if (format == WeightFormat::kF32) body(std::integral_constant<WeightFormat, WeightFormat::kF32>());
  if (format == WeightFormat::kFp8) body(std::integral_constant<WeightFormat, WeightFormat::kFp8>());
  if (format == WeightFormat::kNvfp4) body(std::integral_constant<WeightFormat, WeightFormat::kNvfp4>());
}

const float* output_factors(const Strip& strip) {
  return reinterpret_cast<const float*>(strip.data + strip.layout.factors_offset());
}

void multiply_floats(const Strip& strip, const std::byte* input, int rows, float* sums) {
  with_float_format(strip.layout.format, [&](auto format) HWY_ATTR {
    constexpr WeightFormat kFormat = decltype(format)::value;
    if constexpr (is_quantized(kFormat)) {
      if (rows > FloatTile<kFormat>::kMaxHeight) return walk_strip<WideningTile<kFormat>>(strip, {input, rows}, sums);
    }
    walk_strip<FloatTile<kFormat>>(strip, {input, rows}, sums);
  });
  if (!has_output_factors(strip.layout.format)) return;
  const float* factors = output_factors(strip);
  for (int i = 0; i < rows * kStripOutputs; i += kLanes)
    store(load(sums + i) * load(factors + i % kStripOutputs), sums + i);
}

void pack_floats(const float* x, int columns, int row, int rows, std::byte* input) {
  const int count = ceil_div(columns, kFloatBlockColumns);
  const RowRuns<FloatRun> runs(input, count, row, rows);
  runs[count - 1] = {};
  for_each_vector(columns, [&](unsigned column, int lanes) HWY_ATTR {
    store(load(x + column, lanes), runs[column / kFloatBlockColumns].values + column % kFloatBlockColumns);
  });
}

using Square = float[kStripOutputs][kStripOutputs];

void unpack_affine(const Strip& strip, int first_column, int output, Square& weights, int into) {
  const StripLayout& layout = strip.layout;
  const std::byte* block = strip.data + static_cast<size_t>(first_column / layout.block_columns) * layout.block_bytes();
  const Floats scales = load_as_floats(layout.scale_type, block + layout.code_bytes(), output);
  const Floats biases = load_as_floats(layout.scale_type, block + layout.code_bytes(), kStripOutputs + output);
  const int bits = value_bits(layout.format);
  for (int i = 0, column = first_column % layout.block_columns; i < kFloatBlockColumns; ++i, ++column) {
    const Words words = load_words(block + column * bits / 32 * kWordRowBytes + 4 * output);
    const int shift = 8 * (column % 4) + (bits == 4 ? column & 4 : 0);
    const Words codes = hn::ShiftRightSame(words, shift) & hn::Set(kU32, (1U << bits) - 1);
    store(hn::MulAdd(hn::ConvertTo(kF32, hn::BitCast(kI32, codes)), scales, biases), weights[into + i] + output);
  }
}

// Fills weights[i][o] for the columns first_column + i that exist, and the kPanel outputs o from `output`.
void unpack_panel(const Strip& strip, int first_column, int output, Square& weights) {
  const StripLayout& layout = strip.layout;
  for (int i = 0; i < std::min(kStripOutputs, layout.columns - first_column); i += kFloatBlockColumns) {
    if (is_affine(layout.format)) {
      for (int v = 0; v < 2; ++v) unpack_affine(strip, first_column + i, output + v * kLanes, weights, i);
    }
    with_float_format(layout.format, [&](auto format) HWY_ATTR {
      using Reader = BlockReader<format(), 2>;
      const size_t block = (first_column + i) / kFloatBlockColumns;
      const Reader reader(strip.data + block * Reader::kLayout.block_bytes(), output);
      for (int column = 0; column < kFloatBlockColumns; ++column) {
        STRETTO_UNROLL
        for (int v = 0; v < 2; ++v) {
          Floats value = reader.read(column, v);
          if constexpr (has_output_factors(format())) value = value * load(output_factors(strip) + output + v * kLanes);
          store(value, weights[i + column] + output + v * kLanes);
        }
      }
    });
  }
}

// One output's codes lie too far apart for the processor to see them coming.
void prefetch_output(const Strip& strip, int first_column, int output) {
  const StripLayout& layout = strip.layout;
  const int code_bytes = value_bits(layout.format) < 8 || is_affine(layout.format) ? 4 : value_bits(layout.format) / 8;
  const int end = std::min(layout.blocks(), ceil_div(first_column + kStripOutputs, layout.block_columns));
  const int block_bytes = layout.block_bytes();
  for (int block = ceil_div(first_column, layout.block_columns); block < end; ++block) {
    for (int offset = output * code_bytes; offset < block_bytes; offset += kStripOutputs * code_bytes) {
      prefetch(strip.data + static_cast<size_t>(block) * block_bytes + offset);
    }
  }
}

void read_weights(const Strip& strip, int output, float* out) {
  HWY_ALIGN Square weights;
  for (int first = 0; first < strip.layout.columns; first += kStripOutputs) {
    prefetch_output(strip, first + kStripOutputs, output);
    unpack_panel(strip, first, output / kPanel * kPanel, weights);
    for (int i = 0; i < std::min(kStripOutputs, strip.layout.columns - first); ++i) out[first + i] = weights[i][output];
  }
}

// A square of the strip, transposed, is itself a chunk of an F32 strip.
void multiply_transposed(const Strip& strip, int first_column, const std::byte* input, int rows, float* sums) {
  HWY_ALIGN Square weights;
  HWY_ALIGN Square transposed;
  if (first_column + kStripOutputs > strip.layout.columns) std::memset(weights, 0, sizeof weights);
  for (int output = 0; output < kStripOutputs; output += kPanel) unpack_panel(strip, first_column, output, weights);
  for (int row = 0; row < kStripOutputs; row += kLanes) {
    for (int column = 0; column < kStripOutputs; column += kLanes) {
      Words square[kLanes];
      STRETTO_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = hn::BitCast(kU32, load(weights[row + i] + column));
      transpose(square);
      STRETTO_UNROLL
      for (int i = 0; i < kLanes; ++i) store(hn::BitCast(kF32, square[i]), transposed[column + i] + row);
    }
  }
  constexpr int kBlocks = kStripOutputs / kFloatBlockColumns;
  const StripLayout& layout = strip.layout;
  const size_t next_block = ceil_div(first_column + kStripOutputs, layout.block_columns);
  const TileWork<FloatRun> work{.weights = reinterpret_cast<std::byte*>(transposed),
                                .blocks = kBlocks,
                                .resumed = true,
                                .ahead = strip.data + next_block * layout.block_bytes(),
                                .ahead_bytes = ceil_div(kStripOutputs, layout.block_columns) * layout.block_bytes()};
  walk_rows<FloatTile<WeightFormat::kF32>>(work, {input, rows}, 0, kBlocks, sums);
}

}  // namespace

void install_float_matmul(Kernels& kernels) {
  kernels.read_weights = read_weights;
  kernels.pack_floats = pack_floats;
  kernels.multiply_floats = multiply_floats;
  kernels.multiply_transposed = multiply_transposed;
}

}  // namespace stretto::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
