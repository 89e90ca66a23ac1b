// The layout of a block of weights in each packing, and how its codes become BF16.
//
// A warp multiplies 16 rows. Lane l holds rows 2 * (l / 4) and the next as the upper and lower half of the tensor
// cores' A operand, so that a gate meets its value, or an output its neighbour, in one thread.
//
// kBf16: the 128 rows in operand order, each 128 bytes, with the 128-byte swizzle that wgmma reads.
// Others: each thread's 32 codes in the order it uses them, 16 bytes to a plane; then `scale_words` planes that hold
// one word for each row.
//
// No code is converted. Its bits are put where BF16 reads them as a tiny multiple of its value, subnormals included,
// and one fused multiply-add scales that up and rounds once. Scales that BF16 would round need more instructions than
// that, unless their groups are wide enough for them to go onto the sums instead: see `GroupScale`.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "backend/cuda/matmul/matrix.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace stretto::cuda {

inline constexpr int kTileThreads = kTileRows / 16 * kWarpSize;
inline constexpr int kBlockSteps = kBlockColumns / 16;  // A tensor-core instruction takes 16 columns.
inline constexpr int kRowBytes = kBlockColumns * 2;     // Of BF16.
inline constexpr int kCodePlaneBytes = kTileThreads * 16;
inline constexpr int kScalePlaneBytes = kTileRows * 4;

// Group scales must make up for the tiny codes, by more than BF16 can hold. This much is left to the row's scale.
inline constexpr int kDeferredExponent = 24;
inline constexpr int kIntegerExponent = 133;  // The bits of an integer below 256 are that integer * 2^-133.
inline constexpr int kE2m1Exponent = 126;

constexpr int code_bytes(Packing packing) { return kTileRows * kBlockColumns * code_bits(packing) / 8; }

// Where the 16 bytes `chunk` of a row of BF16 lie, among rows of kRowBytes.
__device__ __forceinline__ int swizzled(int row, int chunk) { return row * kRowBytes + (chunk ^ row % 8) * 16; }

// Where a tile's row stands in the A operands.
__device__ __forceinline__ int operand_row(int row) { return row / 16 * 16 + row % 2 * 8 + row % 16 / 2; }

template <Packing kPacking>
__device__ __forceinline__ bool has_f16_scales(const PackedMatrix& matrix) {
  return kPacking == Packing::kAffine8By16 || (is_affine(kPacking) && matrix.f16_scales);
}

// Written as moves of halves, these two fold into the instruction that uses them.
__device__ __forceinline__ uint32_t both_low(uint32_t pair) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
  return pair;
}

__device__ __forceinline__ uint32_t both_high(uint32_t pair) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
  return pair;
}

// scale * code + bias for two integer codes that stand kShift bits up in their halves. BF16 scales come with the powers
// of two already in them, and F16 scales as published.
template <bool kF16Scales, int kShift>
__device__ __forceinline__ uint32_t scale_integers(uint32_t codes, uint32_t scales) {
  if constexpr (kF16Scales) {
    const auto power = [](int exponent) { return __int_as_float((127 + exponent) << 23); };
    const float scale = __half2float(__ushort_as_half(scales)) * power(kIntegerExponent - kDeferredExponent - kShift);
    const float bias = __half2float(__ushort_as_half(scales >> 16)) * power(-kDeferredExponent);
    return pack_bf16(fmaf(low_bf16(codes), scale, bias), fmaf(high_bf16(codes), scale, bias));
  } else {
    return fma_bf16(codes, both_low(scales), both_high(scales));
  }
}

// Which of a thread's words holds register `index` of the A operand of `step`. A word of FP8 has one row's codes, so
// that it is also an operand of FP8 arithmetic as it stands.
constexpr int code_word(Packing packing, int step, int index) {
  return is_fp8(packing) ? 2 * step + index % 2 : (4 * step + index) * code_bits(packing) / 16;
}

// Register `index` of the A operand of `step`: two neighbouring columns of row index % 2, in the step's half index / 2.
// `codes` is the thread's word `code_word`. With 8 bits it has a byte for each value in turn, and with 4 bits nibble
// `index` of each half for the two values. `scales` is the row's word for this step: a scale and a bias; for kNvfp4 the
// scales of an even and an odd step; for kBlockFp8 the scale in F32; for kZeroPoint4 the scale and the negated zero
// point. The last two leave their scale out.
template <Packing kPacking, bool kF16Scales>
__device__ __forceinline__ uint32_t decode_pair(uint32_t codes, uint32_t scales, int step, int index) {
  if constexpr (is_fp8(kPacking)) {
    constexpr uint32_t kTwoTo120 = 0x7B807B80;
    return multiply_bf16(spread_e4m3(codes, index / 2), kTwoTo120);
  } else if constexpr (kPacking == Packing::kZeroPoint4) {
    const int shift = index % 2 * 4;
    const uint32_t powers = ((127 + kIntegerExponent - kDeferredExponent - shift) << 7) * 0x10001;
    return fma_bf16(codes >> index / 2 * 8 & 0x000F000F << shift, powers, both_high(scales));
  } else if constexpr (kPacking == Packing::kAffine8 || kPacking == Packing::kAffine8By16) {
    return scale_integers<kF16Scales, 0>(__byte_perm(codes, 0, index % 2 == 0 ? 0x4140 : 0x4342), scales);
  } else if constexpr (kPacking == Packing::kAffine4) {
    const uint32_t bytes = codes >> index / 2 * 8;
    return index % 2 == 0 ? scale_integers<kF16Scales, 0>(bytes & 0x000F000F, scales)
                          : scale_integers<kF16Scales, 4>(bytes & 0x00F000F0, scales);
  } else {
    static_assert(kPacking == Packing::kNvfp4);
    const uint32_t top = codes << (12 - 4 * index);
    const uint32_t bits = (top & 0x80008000) | (top >> 6 & 0x01C001C0);
    return multiply_bf16(bits, step % 2 == 0 ? both_low(scales) : both_high(scales));
  }
}

// The scale that `decode_pair` leaves out. It is never 0, except in rows of padding.
template <Packing kPacking>
__device__ __forceinline__ float group_scale(uint32_t scales) {
  return kPacking == Packing::kBlockFp8 ? __uint_as_float(scales) : __half2float(__ushort_as_half(scales));
}

// Where a plane of scales has the words of a pair of rows.
template <Packing kPacking>
__device__ __forceinline__ int scale_offset(const PackedMatrix& matrix, unsigned row_pair) {
  return (kPacking == Packing::kBlockFp8 ? row_pair >> matrix.scale_shift : row_pair) * 8;
}

using Operands = uint32_t[kBlockSteps][4];

// A thread's share of a block.
template <Packing kPacking>
struct Codes {
  // The most groups of columns that a block can have. If it has one where it could have two, that one is read twice.
  static constexpr int kGroups = kPacking == Packing::kAffine8By16           ? 4
                                 : is_fp8(kPacking) || scales_sums(kPacking) ? 1
                                                                             : 2;

  uint32_t words[code_bits(kPacking) / 4][4];
  uint32_t scales[kGroups][2] = {};  // For each of the thread's rows.

  // `block` is an address in shared memory.
  __device__ Codes(const PackedMatrix& matrix, uint32_t block, unsigned thread = threadIdx.x) {
#pragma unroll
    for (int i = 0; i < code_bits(kPacking) / 4; ++i) {
      if constexpr (kPacking == Packing::kBf16) {
        const int row = thread / kWarpSize * 16 + thread % 16;
        load_matrices(words[i], block + swizzled(row, 2 * i + thread % kWarpSize / 16));
      } else {
        const uint4 plane = load_shared(block + i * kCodePlaneBytes + thread * 16);
        words[i][0] = plane.x, words[i][1] = plane.y, words[i][2] = plane.z, words[i][3] = plane.w;
      }
    }
    if constexpr (kPacking != Packing::kBf16 && kPacking != Packing::kFp8) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int word = kGroups == 2 ? group * (matrix.scale_words - 1) : group;
        const uint32_t plane = block + code_bytes(kPacking) + word * kScalePlaneBytes;
        asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                     : "=r"(scales[group][0]), "=r"(scales[group][1])
                     : "r"(plane + scale_offset<kPacking>(matrix, thread / 4))
                     : "memory");
      }
    }
  }

  template <bool kF16Scales>
  __device__ void decode(Operands& operands) const {
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int word = code_word(kPacking, step, index);
        operands[step][index] = words[word / 4][word % 4];
        if constexpr (kPacking != Packing::kBf16) {
          operands[step][index] = decode_pair<kPacking, kF16Scales>(
              operands[step][index], scales[step * kGroups / kBlockSteps][index % 2], step, index);
        }
      }
    }
  }
};

// Puts the groups' scales onto a thread's sums, for the packings that need it. The sums are kept in units of the
// present group's scale, so a new group costs one multiplication for each sum and no second set of them.
template <Packing kPacking>
class GroupScale {
 public:
  // Moves on to the group that starts with this block. `rescale` must follow before the block is multiplied.
  __device__ void enter(const Codes<kPacking>& codes) {
    if constexpr (scales_sums(kPacking)) {
      const float2 next{group_scale<kPacking>(codes.scales[0][0]), group_scale<kPacking>(codes.scales[0][1])};
      ratio_ = {__fdividef(scale_.x, next.x), __fdividef(scale_.y, next.y)};
      scale_ = next;
    }
  }

  template <int kRuns>
  __device__ void rescale(float (*sums)[4]) const {
    multiply<kRuns>(sums, ratio_);
  }

  // Makes them the true sums, after the last block.
  template <int kRuns>
  __device__ void finish(float (*sums)[4]) const {
    multiply<kRuns>(sums, scale_);
  }

 private:
  template <int kRuns>
  __device__ static void multiply(float (*sums)[4], float2 factors) {
#pragma unroll
    for (int i = 0; i < (scales_sums(kPacking) ? 4 * kRuns : 0); ++i) {
      sums[i / 4][i % 4] *= i % 4 < 2 ? factors.x : factors.y;
    }
  }

  float2 scale_ = {};
  float2 ratio_ = {};
};

// Eight columns of a row of a quantized block in device memory. They can be on their way long before `decode`.
template <Packing kPacking>
class Chunk {
 public:
  Chunk() = default;

  __device__ Chunk(const PackedMatrix& matrix, const std::byte* block, int row, int chunk) {
    const int step = chunk / 2;
    const int word = code_word(kPacking, step, chunk % 2 * 2 + row % 2);
    const auto* codes = reinterpret_cast<const uint32_t*>(block + word / 4 * kCodePlaneBytes) + row / 2 * 16 + word % 4;
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) codes_[lane] = codes[lane * 4];
    if constexpr (kPacking != Packing::kFp8) {
      const std::byte* plane =
          block + code_bytes(kPacking) + step * matrix.scale_words / kBlockSteps * kScalePlaneBytes;
      scales_ = reinterpret_cast<const uint32_t*>(plane + scale_offset<kPacking>(matrix, row / 2))[row % 2];
    }
  }

  __device__ uint4 decode(const PackedMatrix& matrix, int row, int chunk) const {
    const int index = chunk % 2 * 2 + row % 2;
    const auto pair = [&](int lane) {
      if (has_f16_scales<kPacking>(matrix)) return decode_pair<kPacking, true>(codes_[lane], scales_, chunk / 2, index);
      const uint32_t values = decode_pair<kPacking, false>(codes_[lane], scales_, chunk / 2, index);
      const float scale = group_scale<kPacking>(scales_);
      return scales_sums(kPacking) ? pack_bf16(low_bf16(values) * scale, high_bf16(values) * scale) : values;
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

 private:
  uint32_t codes_[4];
  uint32_t scales_ = 0;
};

template <Packing kPacking>
__device__ __forceinline__ uint4 decode_chunk(const PackedMatrix& matrix, const std::byte* block, int row, int chunk) {
  return Chunk<kPacking>(matrix, block, row, chunk).decode(matrix, row, chunk);
}

// The BF16 values of columns [column, column + 8) of a row, before `row_scale`; `column` is a multiple of 8. Padding
// may be read and is finite. A gated matrix has two rows for each output.
__device__ __forceinline__ uint4 read_weights(const PackedMatrix& matrix, int row, int column) {
  const int64_t block_index = static_cast<int64_t>(row / kTileRows) * matrix.blocks + column / kBlockColumns;
  const std::byte* block = matrix.data + block_index * matrix.block_bytes;
  const int chunk = column % kBlockColumns / 8;
  row %= kTileRows;
  switch (matrix.packing) {
    case Packing::kFp8: return decode_chunk<Packing::kFp8>(matrix, block, row, chunk);
    case Packing::kAffine4: return decode_chunk<Packing::kAffine4>(matrix, block, row, chunk);
    case Packing::kAffine8: return decode_chunk<Packing::kAffine8>(matrix, block, row, chunk);
    case Packing::kBlockFp8: return decode_chunk<Packing::kBlockFp8>(matrix, block, row, chunk);
    case Packing::kAffine8By16: return decode_chunk<Packing::kAffine8By16>(matrix, block, row, chunk);
    case Packing::kZeroPoint4: return decode_chunk<Packing::kZeroPoint4>(matrix, block, row, chunk);
    case Packing::kNvfp4: return decode_chunk<Packing::kNvfp4>(matrix, block, row, chunk);
    default: return *reinterpret_cast<const uint4*>(block + swizzled(operand_row(row), chunk));
  }
}

__device__ __forceinline__ float row_scale(const PackedMatrix& matrix, int row) {
  return matrix.row_scales == nullptr ? 1.0F : matrix.row_scales[row];
}

// Calls visit.template operator()<packing>().
template <class Visit>
auto with_packing(Packing packing, Visit visit) {
  switch (packing) {
    case Packing::kFp8: return visit.template operator()<Packing::kFp8>();
    case Packing::kAffine4: return visit.template operator()<Packing::kAffine4>();
    case Packing::kAffine8: return visit.template operator()<Packing::kAffine8>();
    case Packing::kBlockFp8: return visit.template operator()<Packing::kBlockFp8>();
    case Packing::kAffine8By16: return visit.template operator()<Packing::kAffine8By16>();
    case Packing::kZeroPoint4: return visit.template operator()<Packing::kZeroPoint4>();
    case Packing::kNvfp4: return visit.template operator()<Packing::kNvfp4>();
    default: return visit.template operator()<Packing::kBf16>();
  }
}

}  // namespace stretto::cuda
