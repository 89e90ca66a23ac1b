// From a checkpoint's rows to strips.
#include <algorithm>
#include <cmath>
#include <cstring>

// clang-format off
#include "backend/cpu/simd/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/pack_weights.cc"
#include <hwy/foreach_target.h>
#include "backend/cpu/simd/strip_walk.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace stretto::cpu::HWY_NAMESPACE {
namespace {

constexpr int kPrefetchBytes = 256;

// words[i][output] = word first_word + i of that row of the plane.
void transpose_words(const ByteRows& plane, int rows, int row_bytes, int first_word,
                     uint32_t (&words)[kLanes][kStripOutputs]) {
  const hn::ScalableTag<uint8_t> bytes;
  const int offset = 4 * first_word;
  const int present = std::max(row_bytes - offset, 0);
  for (int first = 0; first < kStripOutputs; first += kLanes) {
    Words square[kLanes];
    if (first + kLanes <= rows && present >= 4 * kLanes) {
      STRETTO_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const auto* from = reinterpret_cast<const uint8_t*>(plane.row(first + i) + offset);
        prefetch(from + kPrefetchBytes);
        square[i] = hn::BitCast(kU32, hn::LoadU(bytes, from));
      }
    } else {
      uint32_t padded[kLanes][kLanes] = {};
      for (int i = 0; i < std::min(kLanes, rows - first); ++i) {
        std::memcpy(padded[i], plane.row(first + i) + offset, std::min(present, 4 * kLanes));
      }
      STRETTO_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = hn::LoadU(kU32, padded[i]);
    }
    transpose(square);
    STRETTO_UNROLL
    for (int i = 0; i < kLanes; ++i) hn::StoreU(square[i], kU32, words[i] + first);
  }
}

// Gives each of a word's codes a row of its own.
template <class Code>
HWY_INLINE void split_codes(const uint32_t* words, std::byte* to) {
  const hn::Rebind<Code, decltype(kU32)> codes;
  for (int output = 0; output < kStripOutputs; output += kLanes) {
    Words rest = hn::LoadU(kU32, words + output);
    STRETTO_UNROLL
    for (size_t code = 0; code < 4 / sizeof(Code); ++code, rest = hn::ShiftRight<8 * sizeof(Code)>(rest)) {
      hn::StoreU(hn::TruncateTo(codes, rest), codes, reinterpret_cast<Code*>(to) + code * kStripOutputs + output);
    }
  }
}

// Two outputs a vector apart share a word, so that a shift and a mask widen them.
HWY_INLINE void pair_bf16(const uint32_t* words, std::byte* to) {
  const Words high = hn::Set(kU32, 0xFFFF0000);
  auto* pairs = reinterpret_cast<uint32_t*>(to);
  STRETTO_UNROLL
  for (int output = 0; output < kStripOutputs; output += kPanel) {
    const Words a = hn::LoadU(kU32, words + output);
    const Words b = hn::LoadU(kU32, words + output + kLanes);
    hn::StoreU(hn::AndNot(high, a) | hn::ShiftLeft<16>(b), kU32, pairs + output / 2);
    hn::StoreU(hn::ShiftRight<16>(a) | (b & high), kU32, pairs + (kStripOutputs + output) / 2);
  }
}

template <int Distance>
HWY_INLINE Words swap_bits(Words words, uint32_t mask) {
  const Words difference = (words ^ hn::ShiftRight<Distance>(words)) & hn::Set(kU32, mask);
  return words ^ difference ^ hn::ShiftLeft<Distance>(difference);
}

// The first four codes go to the low nibbles, and the other four to the high ones.
HWY_INLINE void spread_nibbles(const uint32_t* words, std::byte* to) {
  for (int output = 0; output < kStripOutputs; output += kLanes) {
    const Words spread = swap_bits<4>(swap_bits<8>(hn::LoadU(kU32, words + output), 0x0000FF00), 0x00F000F0);
    hn::StoreU(spread, kU32, reinterpret_cast<uint32_t*>(to) + output);
  }
}

// Four rows of words become three. The last row's codes go two bits at a time to the top of the other rows' bytes.
HWY_INLINE void squeeze_six_bits(const uint32_t* words, std::byte* to) {
  for (int output = 0; output < kStripOutputs; output += kLanes) {
    const Words last = hn::LoadU(kU32, words + 3 * kStripOutputs + output);
    STRETTO_UNROLL
    for (int word = 0; word < 3; ++word) {
      const Words top = hn::ShiftLeftSame(last, 6 - 2 * word) & hn::Set(kU32, 0xC0C0C0C0);
      const int index = word * kStripOutputs + output;
      hn::StoreU(hn::LoadU(kU32, words + index) | top, kU32, reinterpret_cast<uint32_t*>(to) + index);
    }
  }
}

void pack_codes(const WeightView& view, const StripLayout& layout, std::byte* strip) {
  const int block_words = layout.block_columns * value_bits(view.format) / 32;
  const int row_words = layout.blocks() * block_words;
  const auto row_bytes = static_cast<int>(int64_t{view.cols} * value_bits(view.format) / 8);
  const int scale_bytes = layout.block_bytes() - layout.code_bytes();
  HWY_ALIGN uint32_t words[kLanes][kStripOutputs];
  const int step_words = layout.six_bit_codes ? 4 : 1;
  for (int word = 0, in_block = 0; word < row_words; word += step_words) {
    if (word % kLanes == 0) transpose_words(view.values, view.rows, row_bytes, word, words);
    const uint32_t* from = words[word % kLanes];
    switch (view.format) {
      case WeightFormat::kBf16: pair_bf16(from, strip); break;
      case WeightFormat::kF16: split_codes<uint16_t>(from, strip); break;
      case WeightFormat::kFp8: split_codes<uint8_t>(from, strip); break;
      case WeightFormat::kAffine4: spread_nibbles(from, strip); break;
      default:
        if (layout.six_bit_codes) {
          squeeze_six_bits(from, strip);
        } else {
          std::memcpy(strip, from, kWordRowBytes);
        }
    }
    strip += (layout.six_bit_codes ? 3 : 1) * kWordRowBytes;
    in_block += step_words;
    if (in_block == block_words) {
      in_block = 0;
      strip += scale_bytes;
    }
  }
}

// Writes column i of the plane at to + i * stride.
template <size_t Bytes>
void scatter_columns(const ByteRows& plane, int rows, int columns, std::byte* to, size_t stride) {
  for (int column = 0; column < columns; ++column, to += stride) {
    for (int row = 0; row < rows; ++row) std::memcpy(to + row * Bytes, plane.row(row) + column * Bytes, Bytes);
    std::memset(to + rows * Bytes, 0, (kStripOutputs - rows) * Bytes);
  }
}

void pack_strip(const WeightView& view, const StripLayout& layout, std::byte* strip) {
  pack_codes(view, layout, strip);

  const size_t size = float_bytes(view.scale_type);
  const auto scatter = size == 4 ? scatter_columns<4> : size == 2 ? scatter_columns<2> : scatter_columns<1>;
  std::byte* scales = strip + layout.code_bytes();
  auto* factors = reinterpret_cast<float*>(strip + layout.factors_offset());
  if (is_affine(view.format)) {
    scatter(view.scales, view.rows, layout.blocks(), scales, layout.block_bytes());
    if (!layout.zero_point)
      scatter(view.biases, view.rows, layout.blocks(), scales + size * kStripOutputs, layout.block_bytes());
  } else if (view.format == WeightFormat::kNvfp4) {
    scatter(view.scales, view.rows, layout.blocks(), scales, layout.block_bytes());
    std::fill_n(factors, kStripOutputs, view.global_scale * kE4m3Deficit);
  } else if (layout.is_grouped_fp8()) {
    for (int block = 0; block < layout.blocks(); ++block, scales += layout.block_bytes()) {
      const int group = block * kFp8GroupColumns / view.group_size;
      for (int row = 0; row < kStripOutputs; ++row) {
        reinterpret_cast<float*>(scales)[row] =
            row < view.rows ? load_float(view.scale_type, view.scales.row(row), group) : 0;
      }
    }
    std::fill_n(factors, kStripOutputs, kE4m3Deficit);
  } else if (view.format == WeightFormat::kFp8) {
    HWY_ALIGN std::byte row_scales[kWordRowBytes];
    scatter(view.scales, view.rows, 1, row_scales, 0);
    for (int output = 0; output < kStripOutputs; output += kLanes) {
      store(load_as_floats(view.scale_type, row_scales, output) * splat(kE4m3Deficit), factors + output);
    }
  }
}

}  // namespace

void install_pack_weights(Kernels& kernels) { kernels.pack_strip = pack_strip; }

}  // namespace stretto::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
