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
// and one fused multiply-add scales that up and rounds once.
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

// Register `index` of the A operand of `step`: two neighbouring columns of row index % 2, in the step's half index / 2.
// With 8 bits, `codes` is the thread's word 2 * step + index / 2, a byte for each value in turn. With 4 bits it is
// word `step`, with nibble `index` of each half for the two values. `scales` is the row's word for this step: a
// scale and a bias; for kNvfp4 the scales of an even and an odd step; for kBlockFp8 two terms that add up to the scale,
// which one BF16 would round.
template <Packing kPacking, bool kF16Scales>
__device__ __forceinline__ uint32_t decode_pair(uint32_t codes, uint32_t scales, int step, int index) {
  if constexpr (kPacking == Packing::kFp8) {
    constexpr uint32_t kTwoTo120 = 0x7B807B80;
    return multiply_bf16(spread_e4m3(codes, index % 2), kTwoTo120);
  } else if constexpr (kPacking == Packing::kBlockFp8) {
    const uint32_t bits = spread_e4m3(codes, index % 2);
    return fma_bf16(bits, both_low(scales), multiply_bf16(bits, both_high(scales)));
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

using Operands = uint32_t[kBlockSteps][4];

// A thread's share of a quantized block.
template <Packing kPacking>
struct Codes {
  // The most groups of columns that a block can have. If it has one where it could have two, that one is read twice.
  static constexpr int kGroups = kPacking == Packing::kAffine8By16 ? 4 : is_fp8(kPacking) ? 1 : 2;

  uint32_t words[code_bits(kPacking)];
  uint32_t scales[kGroups][2] = {};  // For each of the thread's rows.

  // `block` is an address in shared memory.
  __device__ Codes(const PackedMatrix& matrix, uint32_t block, unsigned thread = threadIdx.x) {
#pragma unroll
    for (int i = 0; i < code_bits(kPacking); i += 4) {
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "r"(block + i / 4 * kCodePlaneBytes + thread * 16)
                   : "memory");
    }
    if constexpr (kPacking != Packing::kFp8) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int word = kGroups == 2 ? group * (matrix.scale_words - 1) : group;
        const uint32_t plane = block + code_bytes(kPacking) + word * kScalePlaneBytes;
        asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                     : "=r"(scales[group][0]), "=r"(scales[group][1])
                     : "r"(plane + thread / 4 * 8)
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
        const uint32_t word = words[code_bits(kPacking) == 4 ? step : 2 * step + index / 2];
        operands[step][index] =
            decode_pair<kPacking, kF16Scales>(word, scales[step * kGroups / kBlockSteps][index % 2], step, index);
      }
    }
  }
};

// Eight columns of a row of a quantized block in device memory. They can be on their way long before `decode`.
template <Packing kPacking>
class Chunk {
 public:
  Chunk() = default;

  __device__ Chunk(const PackedMatrix& matrix, const std::byte* block, int row, int chunk) {
    const int step = chunk / 2;
    const int word = code_bits(kPacking) == 4 ? step : chunk;
    const auto* codes = reinterpret_cast<const uint32_t*>(block + word / 4 * kCodePlaneBytes) + row / 2 * 16 + word % 4;
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) codes_[lane] = codes[lane * 4];
    if constexpr (kPacking != Packing::kFp8) {
      const std::byte* plane =
          block + code_bytes(kPacking) + step * matrix.scale_words / kBlockSteps * kScalePlaneBytes;
      scales_ = reinterpret_cast<const uint32_t*>(plane)[row];
    }
  }

  __device__ uint4 decode(const PackedMatrix& matrix, int row, int chunk) const {
    const int index = chunk % 2 * 2 + row % 2;
    const auto pair = [&](int lane) {
      return has_f16_scales<kPacking>(matrix) ? decode_pair<kPacking, true>(codes_[lane], scales_, chunk / 2, index)
                                              : decode_pair<kPacking, false>(codes_[lane], scales_, chunk / 2, index);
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
    case Packing::kNvfp4: return visit.template operator()<Packing::kNvfp4>();
    default: return visit.template operator()<Packing::kBf16>();
  }
}

}  // namespace stretto::cuda
