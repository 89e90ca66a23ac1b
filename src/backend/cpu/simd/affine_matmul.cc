// Matmuls of affine codes with activations quantized to 8 bits, in integers.
#include <algorithm>
#include <cmath>
#include <cstring>

// clang-format off
#include "backend/cpu/simd/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/affine_matmul.cc"
#include <hwy/foreach_target.h>
#include "backend/cpu/simd/strip_walk.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace stretto::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<uint8_t> kU8;
constexpr hn::ScalableTag<int8_t> kI8;
constexpr hn::ScalableTag<int16_t> kI16;

constexpr float kMaxInputCode = 127;
constexpr bool kHasVnni = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;

// The compiler's own vectors. Highway's integer vectors all have 64-bit lanes underneath on x86, and GCC answers a sum
// that is carried around a loop in that type with two copies of it, which then spill.
using Sums16 = int16_t __attribute__((vector_size(4 * kLanes)));
using Sums32 = int32_t __attribute__((vector_size(4 * kLanes)));

template <class Vector, class Sums>
HWY_INLINE Vector as(Sums sums) {
  return Vector{reinterpret_cast<decltype(Vector::raw)>(sums)};
}

// Adds four products of a code and an activation to each lane, in the way that the target does best.
template <int Bits>
struct QuadDot {
  // Without VNNI, x86 multiplies bytes into 16-bit sums of pairs. Eight such sums of 4-bit codes fit in 16 bits.
  static constexpr bool kNarrowSums = HWY_ARCH_X86 && !kHasVnni && Bits == 4;

  // Subtracted from each code, where the instruction wants signed ones or full bytes would saturate it.
  static constexpr int kOffset = !kHasVnni && Bits == 8 ? 128 : 0;

  // Moving the signs to the activations takes a second register for each vector of codes.
  static constexpr int kSpareRows = HWY_ARCH_X86 && kOffset != 0 ? 3 : 1;

  static HWY_INLINE Words codes(const std::byte* piece, int quad) {
    const Words words = load_quad<Bits>(piece, quad);
    return kOffset == 0 ? words : words ^ hn::Set(kU32, kOffset * 0x01010101U);
  }

  using Sums = std::conditional_t<kNarrowSums, Sums16, Sums32>;

  static HWY_INLINE Sums add(Sums sums, Words codes, Ints inputs) {
    const auto x = hn::BitCast(kI8, inputs);
    const auto w = hn::BitCast(kI8, codes);
    if constexpr (kHasVnni) {
      return reinterpret_cast<Sums>(hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(kU8, w), x, as<Ints>(sums)).raw);
    } else {
#if HWY_ARCH_X86
      const auto pairs = kOffset == 0 ? hn::SatWidenMulPairwiseAdd(kI16, hn::BitCast(kU8, w), x)
                                      : hn::SatWidenMulPairwiseAdd(kI16, hn::BitCast(kU8, hn::Abs(w)),
                                                                   hn::IfNegativeThenNegOrUndefIfZero(w, x));
      sums += reinterpret_cast<Sums>(kNarrowSums ? pairs.raw : widen(pairs).raw);
      asm volatile("" : "+x"(sums));  // Or GCC does all the multiplications first, and spills their results.
      return sums;
#elif HWY_TARGET == HWY_NEON && !defined(__ARM_FEATURE_DOTPROD)
      // The compiler offers no intrinsic for an extension that the target does not name; see targets.h.
      asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(w.raw), "w"(x.raw));
      return sums;
#else
      return reinterpret_cast<Sums>(hn::SumOfMulQuadAccumulate(kI32, w, x, as<Ints>(sums)).raw);
#endif
    }
  }

  static HWY_INLINE Floats finish(Sums sums) {
    return hn::ConvertTo(kF32, kNarrowSums ? widen(as<hn::Vec<decltype(kI16)>>(sums)) : as<Ints>(sums));
  }

  static HWY_INLINE Ints widen(hn::Vec<decltype(kI16)> pairs) {
    return hn::WidenMulPairwiseAdd(kI32, pairs, hn::Set(kI16, 1));
  }
};

// The longest run that lies within one group of weights, and that the integer sums can hold.
InputForm affine_input_form(const StripLayout& layout) {
  if (layout.block_columns % 32 != 0) return InputForm::kInt8By16;
  const bool short_runs = QuadDot<4>::kNarrowSums && layout.format == WeightFormat::kAffine4;
  return short_runs || layout.block_columns % 64 != 0 ? InputForm::kInt8By32 : InputForm::kInt8By64;
}

// A strip's layout, with what the tiles need of it worked out once.
struct GroupShape {
  StripLayout layout;
  int code_bytes;
  int block_bytes;
  int runs;        // In a group.
  int run_pieces;  // Of codes.
};

// A run's products are summed exactly in registers, then scaled and added to the F32 sums in memory.
template <int Bits>
struct AffineTile : TileDefaults {
  using Piece = Int8Piece;
  using Dot = QuadDot<Bits>;
  using Sums = typename Dot::Sums;
  static constexpr int kMemoryBoundRows = kHasVnni ? Bits / 2 : 1;
  static constexpr int kPieceWords = kPieceColumns * Bits / 32;

  template <int Height>
  static HWY_NOINLINE void run(const TileWork<Piece>& work, const GroupShape& group) {
    // One row uses each vector of codes once, so it needs no registers to keep them in.
    constexpr int kVectors = tile_vectors(Height == 1 ? 1 : Height + Dot::kSpareRows);
    constexpr int kWidth = kVectors * kLanes;
    const GroupShape shape = group;
    const int blocks = work.blocks;
    const int scale_steps = ceil_div(shape.block_bytes - shape.code_bytes, kWordRowBytes);
    const int block_steps = shape.code_bytes / kWordRowBytes + scale_steps;
    Prefetcher<4 * kWidth> prefetcher(work, blocks * block_steps * (kStripOutputs / kWidth));
    if (!work.resumed) std::memset(work.sums, 0, sizeof(float) * Height * kStripOutputs);

    for (int output = 0; output < kStripOutputs; output += kWidth) {
      float* const sums = work.sums + output;
      const Piece* x = work.input;
      const std::byte* block = work.weights;
      for (int b = 0; b < blocks; ++b, block += shape.block_bytes) {
        const std::byte* words = block + 4 * output;
        prefetcher.step();
        if (scale_steps > 1) prefetcher.step();
        for (int run = 0; run < shape.runs; ++run, x += Height) {
          Sums dots[Height][kVectors];
          STRETTO_UNROLL
          for (int r = 0; r < Height; ++r) {
            STRETTO_UNROLL
            for (int v = 0; v < kVectors; ++v) dots[r][v] = Sums{};
          }
          int piece = 0;
          do {
            STRETTO_UNROLL
            for (int quad = 0; quad < kPieceQuads; ++quad) {
              if ((quad + 1) * Bits / 8 > quad * Bits / 8) prefetcher.step();  // Once for each word.
              add_quad(words, x, quad, dots);
            }
            words += kPieceWords * kWordRowBytes;
            x += Height;
          } while (++piece < shape.run_pieces);
          add_run(dots, x, shape.layout, block + shape.code_bytes, output, sums);
        }
      }
    }
  }

  template <int Height, int Vectors>
  static HWY_INLINE void add_quad(const std::byte* words, const Piece* x, int quad, Sums (&dots)[Height][Vectors]) {
    Words codes[Vectors];
    STRETTO_UNROLL
    for (int v = 0; v < Vectors; ++v) codes[v] = Dot::codes(words + 4 * v * kLanes, quad);
    STRETTO_UNROLL
    for (int r = 0; r < Height; ++r) {
      int32_t four = 0;
      std::memcpy(&four, x[r].codes + 4 * quad, 4);
      const Ints inputs = hn::Set(kI32, four);
      STRETTO_UNROLL
      for (int v = 0; v < Vectors; ++v) dots[r][v] = Dot::add(dots[r][v], codes[v], inputs);
    }
  }

  template <int Height, int Vectors>
  static HWY_INLINE void add_run(const Sums (&dots)[Height][Vectors], const Piece* x, const StripLayout& layout,
                                 const std::byte* planes, int output, float* sums) {
    asm volatile("" : "+r"(sums));  // Or GCC keeps each sum's address in a register of its own, and spills them.
    STRETTO_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats scales = load_as_floats(layout.scale_type, planes, output + v * kLanes);
      Floats biases = load_biases(layout, planes, output + v * kLanes, scales);
      if constexpr (Dot::kOffset != 0) biases = hn::MulAdd(scales, splat(Dot::kOffset), biases);
      STRETTO_UNROLL
      for (int r = 0; r < Height; ++r) {
        float* sum = sums + r * kStripOutputs + v * kLanes;
        const Floats dot = hn::MulAdd(biases, splat(x[r].totals.code_sum), Dot::finish(dots[r][v]) * scales);
        store(hn::MulAdd(dot, splat(x[r].totals.scale), load(sum)), sum);
      }
    }
  }
};

void multiply_affine(const Strip& strip, const std::byte* input, int rows, float* sums) {
  const StripLayout& layout = strip.layout;
  const InputForm form = affine_input_form(layout);
  const GroupShape shape{layout, layout.code_bytes(), layout.block_bytes(), layout.block_columns / run_columns(form),
                         run_columns(form) / kPieceColumns};
  const StripInput packed{input, rows, row_pieces(form, layout.columns), row_pieces(form, layout.block_columns)};
  if (layout.format == WeightFormat::kAffine4) {
    walk_strip<AffineTile<4>>(strip, packed, sums, shape);
  } else if (layout.six_bit_codes) {
    walk_strip<AffineTile<6>>(strip, packed, sums, shape);
  } else {
    walk_strip<AffineTile<8>>(strip, packed, sums, shape);
  }
}

template <InputForm Form>
void quantize_as(const float* x, int columns, int row, int rows, std::byte* input) {
  constexpr int kSize = run_columns(Form);
  constexpr int kCodePieces = kSize / kPieceColumns;
  const hn::Rebind<int8_t, decltype(kI32)> narrow;
  const RowPieces<Int8Piece> pieces(input, row_pieces(Form, columns), row, rows);
  for (int first = 0; columns > 0; columns -= kSize, x += kSize, first += kCodePieces + 1) {
    Floats magnitudes = splat(1e-30F);  // Keeps the inverse finite.
    STRETTO_UNROLL
    for (int i = 0; i < kSize; i += kLanes) magnitudes = hn::Max(magnitudes, hn::Abs(load(x + i)));
    const float largest = hn::ReduceMax(kF32, magnitudes);
    const Floats inverse = splat(kMaxInputCode / largest);
    Floats sum = hn::Zero(kF32);  // In floats, so that a NaN reaches the result.
    STRETTO_UNROLL
    for (int i = 0; i < kSize; i += kLanes) {
      const Floats codes = hn::Round(load(x + i) * inverse);
      hn::StoreU(hn::DemoteTo(narrow, hn::ConvertInRangeTo(kI32, codes)), narrow,
                 pieces[first + i / kPieceColumns].codes + i % kPieceColumns);
      sum = sum + codes;
    }
    pieces[first + kCodePieces].totals = {largest * (1 / kMaxInputCode), hn::ReduceSum(kF32, sum)};
  }
}

void quantize(const float* x, int columns, InputForm form, int row, int rows, std::byte* input) {
  if (form == InputForm::kInt8By16) return quantize_as<InputForm::kInt8By16>(x, columns, row, rows, input);
  if (form == InputForm::kInt8By32) return quantize_as<InputForm::kInt8By32>(x, columns, row, rows, input);
  quantize_as<InputForm::kInt8By64>(x, columns, row, rows, input);
}

}  // namespace

void install_affine_matmul(Kernels& kernels) {
  kernels.quantize = quantize;
  kernels.multiply_affine = multiply_affine;
  kernels.affine_input_form = affine_input_form;
}

}  // namespace stretto::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
