// Rounds rows to FP8, and instantiates the matmul kernels that multiply them.
#include <algorithm>

#include "backend/cuda/matmul/fp8_sm90.cuh"
#include "backend/cuda/matmul/rounding.cuh"
#include "backend/cuda/ops/norm.cuh"

namespace stretto::cuda {
namespace {

constexpr int kMaxRoundThreads = 512;

__device__ uint32_t block_max(uint32_t value) {
  __shared__ uint32_t warp_largest[kMaxRoundThreads / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = __reduce_max_sync(kAllLanes, value);
  if (lane == 0) warp_largest[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, lane < blockDim.x / kWarpSize ? warp_largest[lane] : 0);
}

// A block for each row.
__global__ void __launch_bounds__(kMaxRoundThreads) round_kernel(Rows x, Fp8Rows out) {
  begin_kernel();
  round_row</*kBatch=*/1>(x, blockIdx.x, out, threadIdx.x, blockDim.x, [](uint32_t bits) { return block_max(bits); });
}

// The bits of a norm and then of `round_kernel`, with the row in registers between the two.
__global__ void __launch_bounds__(kMaxNormThreads, 4) norm_and_round_kernel(Norm op, Fp8Rows out) {
  static_assert(kNormQuads == 2 && kMaxNormThreads <= kMaxRoundThreads);
  __shared__ float warp_sums[kMaxNormThreads / kWarpSize];
  release_next_kernel();
  const int row = blockIdx.x;
  const auto column = [](int quad) { return static_cast<int>(quad * blockDim.x + threadIdx.x) * 4; };
  float4 weights[kNormQuads];
  float4 values[kNormQuads];
#pragma unroll
  for (int i = 0; i < kNormQuads; ++i)
    weights[i] = load_quad<true>(row_of<float>(op.weight, 0), column(i), op.group, 1);
  await_inputs();
#pragma unroll
  for (int i = 0; i < kNormQuads; ++i) values[i] = load_quad<true>(row_of<float>(op.x, row), column(i), op.group, 0);
  const float squares = block_sum(sum_of_squares(values[0]) + sum_of_squares(values[1]), warp_sums);
  const float inverse = rsqrtf(squares / op.group + op.epsilon);

  uint2 quads[kNormQuads] = {};
#pragma unroll
  for (int i = 0; i < kNormQuads; ++i) {
    if (column(i) >= op.group) continue;
    const float4 result = scaled(op, inverse, values[i], weights[i], {});
    quads[i] = {pack_bf16(result.x, result.y), pack_bf16(result.z, result.w)};
    *reinterpret_cast<uint2*>(row_of<uint16_t>(op.out, row) + column(i)) = quads[i];
  }
  const uint32_t largest = largest_bits(0, {quads[0].x, quads[0].y, quads[1].x, quads[1].y});
  const float scale = fp8_scale(block_max(max(largest & 0xFFFF, largest >> 16)));
  if (threadIdx.x == 0) out.scales[row] = scale;
  // Four lanes hold a run. The first two trade a pair with the last two, which gives each a word in `round_run`'s
  // order.
  const int quarter = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < kNormQuads; ++i) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, quarter < 2 ? quads[i].y : quads[i].x, 2);
    const uint32_t codes = round_pairs(quarter < 2 ? quads[i].x : other, quarter < 2 ? other : quads[i].y, 1 / scale);
    const int word = column(i) / 4 - quarter + quarter % 2 * 2 + quarter / 2;
    if (2 * word < out.codes.width) reinterpret_cast<uint32_t*>(row_of<uint16_t>(out.codes, row))[word] = codes;
  }
}

}  // namespace

Fp8Rows round_to_fp8(Queue& queue, Workspace& workspace, const Rows& x) {
  const Fp8Rows out = take_fp8_rows(workspace, x);
  if (const std::optional<Norm> norm = take_last_norm(queue, x, {})) {
    queue.launch("norm and round", norm_and_round_kernel, x.count, norm_threads(x.width), 0, *norm, out);
    return out;
  }
  const int threads = std::min(round_up(count_runs(out), kWarpSize), kMaxRoundThreads);
  queue.launch("round to FP8", round_kernel, x.count, threads, 0, x, out);
  return out;
}

Sm90Kernel sm90_fp8_kernel(int tile_rows) { return find_kernel<Fp8Arithmetic, kFp8TileRows>(tile_rows); }

}  // namespace stretto::cuda
