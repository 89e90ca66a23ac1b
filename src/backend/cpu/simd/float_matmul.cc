// Matmuls with weights that are widened to F32 in registers.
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

// A strip's format and block size, as constants.
template <WeightFormat Format, int BlockColumns = kFloatBlockColumns>
struct Encoding {
  static constexpr WeightFormat kFormat = Format;
  static constexpr StripLayout kLayout{Format, Format == WeightFormat::kNvfp4 ? FloatType::kE4m3 : FloatType::kF32, 0,
                                       BlockColumns};
  static constexpr int kBlockBytes = kLayout.block_bytes();
  static constexpr int kBlockPieces = BlockColumns / kPieceColumns;
  static constexpr bool kHasScales = kBlockBytes > kLayout.code_bytes();
};
using F32Encoding = Encoding<WeightFormat::kF32>;

// Reads Vectors vectors of outputs from one piece of 16 columns, column by column. The strip's output factors are left
// out.
template <class Codes, int Vectors>
class PieceReader {
 public:
  static constexpr WeightFormat kFormat = Codes::kFormat;

  HWY_INLINE PieceReader(const std::byte* blocks, size_t piece, int output) {
    constexpr int kCodeBytes = Codes::kLayout.code_bytes();
    const std::byte* block = blocks + piece / Codes::kBlockPieces * Codes::kBlockBytes;
    codes_ = block + piece % Codes::kBlockPieces * (kCodeBytes / Codes::kBlockPieces) +
             output * (kFormat == WeightFormat::kNvfp4 ? 4 : value_bits(kFormat) / 8);
    if constexpr (Codes::kHasScales) {
      STRETTO_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        scales_[v] = load_as_floats(Codes::kLayout.scale_type, block + kCodeBytes, output + v * kLanes);
      }
    }
  }

  // Shifts are cheaper by a constant.
  template <class Body>
  static HWY_INLINE void for_each_column(const Body& body) {
    constexpr int kTogether = kFormat == WeightFormat::kNvfp4 ? 8 : 1;
    for (int first = 0; first < kFloatBlockColumns / kTogether; ++first) {
      STRETTO_UNROLL
      for (int i = 0; i < kTogether; ++i) body(first * kTogether | i);
    }
  }

  HWY_INLINE Floats read(int column, int vector) const {
    const int index = column * kStripOutputs + vector * kLanes;
    if constexpr (kFormat == WeightFormat::kBf16) {
      const Words pair = load_words(codes_ + 2 * (index - vector % 2 * kLanes));
      return hn::BitCast(kF32, vector % 2 == 0 ? hn::ShiftLeft<16>(pair) : pair & hn::Set(kU32, 0xFFFF0000));
    } else if constexpr (kFormat == WeightFormat::kNvfp4) {
      const Words codes = load_words(codes_ + (column >> 3) * kWordRowBytes + 4 * vector * kLanes);
      return decode_e2m1(hn::ShiftRightSame(codes, 4 * (column & 7))) * scales_[vector];
    } else {
      constexpr FloatType kType = kFormat == WeightFormat::kF16   ? FloatType::kF16
                                  : kFormat == WeightFormat::kFp8 ? FloatType::kE4m3
                                                                  : FloatType::kF32;
      const Floats codes = load_as_floats(kType, codes_, index);
      return Codes::kHasScales ? codes * scales_[vector] : codes;
    }
  }

 private:
  const std::byte* codes_;
  Floats scales_[Vectors];
};

template <class Codes>
struct FloatTile : TileDefaults {
  using Piece = FloatPiece;
  static constexpr int kMaxHeight = Codes::kHasScales ? 4 : kTileRows;
  static constexpr int kMemoryBoundRows = kLanes == 16 && !is_quantized(Codes::kFormat) ? 3 : 1;

  template <int Height>
  static HWY_NOINLINE HWY_FLATTEN void run(const TileWork<FloatPiece>& work) {
    constexpr int kVectors = tile_vectors(Height + (Codes::kHasScales ? 3 : 1));
    constexpr int kWidth = kVectors * kLanes;
    using Reader = PieceReader<Codes, kVectors>;
    const int pieces = work.pieces;
    Prefetcher<Codes::kBlockBytes / Codes::kLayout.block_columns * kWidth / kStripOutputs> prefetcher(
        work, pieces * kPieceColumns * (kStripOutputs / kWidth));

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
      for (int piece = 0; piece < pieces; ++piece) {
        const Reader reader(work.weights, piece, output);
        const FloatPiece* x = work.input + piece * Height;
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
template <class Codes>
class WideningTile : public FloatTile<F32Encoding> {
 public:
  static int chunk_blocks(int /*block_bytes*/) { return kBlocks; }

  HWY_FLATTEN const std::byte* prepare_chunk(const std::byte* weights, int blocks) {
    using Reader = PieceReader<Codes, 2>;
    for (int piece = 0; piece < blocks * Codes::kBlockPieces; ++piece) {
      for (int output = 0; output < kStripOutputs; output += kPanel) {
        const Reader reader(weights, piece, output);
        Reader::for_each_column([&](int column) HWY_ATTR {
          store(reader.read(column, 0), widened_[piece][column] + output);
          store(reader.read(column, 1), widened_[piece][column] + output + kLanes);
        });
      }
    }
    return reinterpret_cast<const std::byte*>(widened_);
  }

 private:
  static constexpr int kBlocks = ceil_div(kChunkBytes / F32Encoding::kBlockBytes, Codes::kBlockPieces);

  HWY_ALIGN float widened_[kBlocks * Codes::kBlockPieces][kPieceColumns][kStripOutputs];
};

// Calls body(the strip's Encoding), unless it is affine.
template <class Body>
HWY_INLINE void with_encoding(const StripLayout& layout, const Body& body) {
  if (layout.is_grouped_fp8()) return body(Encoding<WeightFormat::kFp8, kFp8GroupColumns>());
  if (layout.format == WeightFormat::kBf16) body(Encoding<WeightFormat::kBf16>());
  if (layout.format == WeightFormat::kF16) body(Encoding<WeightFormat::kF16>());
  if (layout.format == WeightFormat::kF32) body(F32Encoding());
  if (layout.format == WeightFormat::kFp8) body(Encoding<WeightFormat::kFp8>());
  if (layout.format == WeightFormat::kNvfp4) body(Encoding<WeightFormat::kNvfp4>());
}

const float* output_factors(const Strip& strip) {
  return reinterpret_cast<const float*>(strip.data + strip.layout.factors_offset());
}

void multiply_floats(const Strip& strip, const std::byte* input, int rows, float* sums) {
  with_encoding(strip.layout, [&](auto encoding) HWY_ATTR {
    using Codes = decltype(encoding);
    const StripInput packed{input, rows, row_pieces(InputForm::kFloat, strip.layout.columns), Codes::kBlockPieces};
    if constexpr (is_quantized(Codes::kFormat)) {
      if (rows > FloatTile<Codes>::kMaxHeight) return walk_strip<WideningTile<Codes>>(strip, packed, sums);
    }
    walk_strip<FloatTile<Codes>>(strip, packed, sums);
  });
  if (!has_output_factors(strip.layout.format)) return;
  const float* factors = output_factors(strip);
  for (int i = 0; i < rows * kStripOutputs; i += kLanes)
    store(load(sums + i) * load(factors + i % kStripOutputs), sums + i);
}

void pack_floats(const float* x, int columns, int row, int rows, std::byte* input) {
  const int count = ceil_div(columns, kFloatBlockColumns);
  const RowPieces<FloatPiece> pieces(input, count, row, rows);
  pieces[count - 1] = {};
  for_each_vector(columns, [&](unsigned column, int lanes) HWY_ATTR {
    store(load(x + column, lanes), pieces[column / kFloatBlockColumns].values + column % kFloatBlockColumns);
  });
}

using Square = float[kStripOutputs][kStripOutputs];

void unpack_affine(const Strip& strip, int first_column, int output, Square& weights, int into) {
  const StripLayout& layout = strip.layout;
  const std::byte* block = strip.data + static_cast<size_t>(first_column / layout.block_columns) * layout.block_bytes();
  const Floats scales = load_as_floats(layout.scale_type, block + layout.code_bytes(), output);
  const Floats biases = load_biases(layout, block + layout.code_bytes(), output, scales);
  const int bits = layout.code_bits();
  const std::byte* piece = block + first_column % layout.block_columns * bits / 32 * kWordRowBytes + 4 * output;
  for (int quad = 0; quad < kPieceQuads; ++quad) {
    const Words codes = bits == 4   ? load_quad<4>(piece, quad)
                        : bits == 6 ? load_quad<6>(piece, quad)
                                    : load_quad<8>(piece, quad);
    for (int i = 0; i < 4; ++i) {
      const Ints code = hn::BitCast(kI32, hn::ShiftRightSame(codes, 8 * i) & hn::Set(kU32, 0xFF));
      store(hn::MulAdd(hn::ConvertTo(kF32, code), scales, biases), weights[into + 4 * quad + i] + output);
    }
  }
}

// Fills weights[i][o] for the columns first_column + i that exist, and the kPanel outputs o from `output`.
void unpack_panel(const Strip& strip, int first_column, int output, Square& weights) {
  const StripLayout& layout = strip.layout;
  for (int i = 0; i < std::min(kStripOutputs, layout.columns - first_column); i += kFloatBlockColumns) {
    if (is_affine(layout.format)) {
      for (int v = 0; v < 2; ++v) unpack_affine(strip, first_column + i, output + v * kLanes, weights, i);
    }
    with_encoding(layout, [&](auto encoding) HWY_ATTR {
      using Codes = decltype(encoding);
      const PieceReader<Codes, 2> reader(strip.data, (first_column + i) / kPieceColumns, output);
      for (int column = 0; column < kFloatBlockColumns; ++column) {
        STRETTO_UNROLL
        for (int v = 0; v < 2; ++v) {
          Floats value = reader.read(column, v);
          if constexpr (has_output_factors(Codes::kFormat))
            value = value * load(output_factors(strip) + output + v * kLanes);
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
  const TileWork<FloatPiece> work{.weights = reinterpret_cast<std::byte*>(transposed),
                                  .blocks = kBlocks,
                                  .pieces = kBlocks,
                                  .resumed = true,
                                  .ahead = strip.data + next_block * layout.block_bytes(),
                                  .ahead_bytes = ceil_div(kStripOutputs, layout.block_columns) * layout.block_bytes()};
  walk_rows<FloatTile<F32Encoding>>(work, {input, rows, kBlocks}, 0, sums);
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
