// Writes a belief's shares where its matmul reads them.
#pragma once

#include "backend/cuda/matmul/weight_formats.cuh"
#include "backend/cuda/sampling/rows.cuh"
#include "backend/cuda/sampling/soft_embedding.h"

namespace stretto::cuda {

// A step of the sm_80 kernel.
inline constexpr int kShareStepTokens = 32;
inline constexpr int kShareRowBytes = kShareStepTokens * 2;

// Where the 16 bytes `piece` of a row lie, so that eight rows cover all banks.
__device__ __forceinline__ int share_offset(int row, int piece) {
  return row * kShareRowBytes + (piece ^ row / 2 % 4) * 16;
}

// A lane's part of a group. Tokens that rank below `floor` have no share.
__device__ __forceinline__ void store_shares(const BeliefMatmul& matmul, const RowRequest& request, const LaneValues& z,
                                             float largest, uint64_t floor = 0) {
  const float4 scales = matmul.head.row_scales == nullptr
                            ? float4{1, 1, 1, 1}
                            : *reinterpret_cast<const float4*>(matmul.head.row_scales + z.first);
  float p[kLaneTokens] = {scales.x, scales.y, scales.z, scales.w};
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    p[i] = rank(ordered(z.values[i]), z.first + i) >= floor
               ? p[i] * Weight(z.values[i], largest, request.belief_sharpness).value
               : 0;
  }
  const int row = request.belief_row;
  const unsigned first_token = z.first;
  if (matmul.wgmma) {
    std::byte* step = matmul.shares + static_cast<int64_t>(first_token / kBlockColumns) * matmul.rows * kRowBytes;
#pragma unroll
    for (int parity = 0; parity < 2; ++parity) {
      const int place = operand_row(first_token % kBlockColumns + parity);
      *reinterpret_cast<uint32_t*>(step + swizzled(row, place / 8) + place % 8 * 2) =
          pack_bf16(p[parity], p[parity + 2]);
    }
  } else {
    std::byte* step =
        matmul.shares + static_cast<int64_t>(first_token / kShareStepTokens) * matmul.rows * kShareRowBytes;
    *reinterpret_cast<uint2*>(step + share_offset(row, first_token % kShareStepTokens / 8) + first_token % 8 * 2) = {
        pack_bf16(p[0], p[1]), pack_bf16(p[2], p[3])};
  }
}

}  // namespace stretto::cuda
