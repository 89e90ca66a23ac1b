// FP8 arithmetic in Hopper's matmul: the tensor cores multiply the weights' codes with rows that are rounded to FP8.
//
// It is row-invariant for three reasons. A row's scale comes from that row alone. The tensor cores' sums, which keep
// only 13 bits of fraction, move to F32 after every 128 columns. And every tile uses wgmma, since mma.sync sums FP8
// differently.
#include <cuda_fp8.h>

#include <algorithm>

#include "backend/cuda/matmul/pipeline_sm90.cuh"

namespace stretto::cuda {
namespace {

constexpr int kMaxRoundThreads = 512;
constexpr int kRunColumns = 16;  // What a thread rounds at a time.

// Eight columns of BF16, with zeros past the end of the row.
__device__ uint4 load_columns(const Rows& x, int row, int column) {
  const int count = x.width - column;
  if (count <= 0) return {};
  const uint4 pairs = *reinterpret_cast<const uint4*>(row_of<uint16_t>(x, row) + column);
  if (count >= 8) return pairs;
  const auto mask = [&](int pair) { return count > 2 * pair + 1 ? ~0U : count > 2 * pair ? 0xFFFFU : 0U; };
  return {pairs.x & mask(0), pairs.y & mask(1), pairs.z & mask(2), pairs.w & mask(3)};
}

// The bits of the largest magnitude in each half of the words.
__device__ uint32_t largest_bits(uint32_t largest, uint4 pairs) {
  constexpr uint32_t kMagnitudes = 0x7FFF7FFF;
  return __vmaxu2(largest, __vmaxu2(__vmaxu2(pairs.x & kMagnitudes, pairs.y & kMagnitudes),
                                    __vmaxu2(pairs.z & kMagnitudes, pairs.w & kMagnitudes)));
}

// A block for each row. Within a run, pairs of the first eight columns alternate with pairs of the last eight, because
// that is the order in which a thread of the matmul holds its weights.
__global__ void __launch_bounds__(kMaxRoundThreads) round_kernel(Rows x, Fp8Rows out) {
  __shared__ uint32_t warp_largest[kMaxRoundThreads / kWarpSize];
  begin_kernel();
  const int row = blockIdx.x;
  const int runs = 2 * out.codes.width / kRunColumns;
  uint4 low = {};
  uint4 high = {};
  const auto load = [&](int run) {
    low = load_columns(x, row, run * kRunColumns);
    high = load_columns(x, row, run * kRunColumns + 8);
  };
  uint32_t largest = 0;
  int run = threadIdx.x;
  for (; run < runs; run += blockDim.x) {
    load(run);
    largest = largest_bits(largest_bits(largest, low), high);
  }
  const unsigned lane = threadIdx.x % kWarpSize;
  largest = __reduce_max_sync(kAllLanes, max(largest & 0xFFFF, largest >> 16));
  if (lane == 0) warp_largest[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  largest = __reduce_max_sync(kAllLanes, lane < blockDim.x / kWarpSize ? warp_largest[lane] : 0);

  const float scale = fmaxf(low_bf16(largest) / kLargestE4m3, 0x1p-126F);
  const float inverse = 1 / scale;
  if (threadIdx.x == 0) out.scales[row] = scale;
  const auto round = [&](uint32_t pair) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({low_bf16(pair) * inverse, high_bf16(pair) * inverse}, __NV_SATFINITE, __NV_E4M3);
  };
  const auto codes = [&](uint32_t first, uint32_t second) { return round(first) | round(second) << 16; };
  // The runs go backwards, since the last one is still in registers.
  for (run -= blockDim.x; run >= 0;) {
    reinterpret_cast<uint4*>(row_of<uint16_t>(out.codes, row))[run] = {codes(low.x, high.x), codes(low.y, high.y),
                                                                       codes(low.z, high.z), codes(low.w, high.w)};
    run -= blockDim.x;
    if (run >= 0) load(run);
  }
}

struct Fp8Arithmetic {
  static constexpr int kStageBlocks = kFp8GroupColumns / kBlockColumns;

#if __CUDA_ARCH__ == 900
  static constexpr int kSteps = kFp8GroupColumns / 32;  // An instruction takes 32 columns.

  // A matrix may end in half a stage. The first block then stands in for the second, whose columns of x are zeros.
  __device__ __forceinline__ static void load_operands(const PackedMatrix& weights, uint32_t stage, bool whole,
                                                       uint32_t (&operands)[kSteps][4]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t block = stage + (whole && step >= kSteps / 2 ? weights.block_bytes : 0);
      const uint4 words = load_shared(block + step % 2 * kCodePlaneBytes + threadIdx.x * 16);
      operands[step][0] = __byte_perm(words.x, words.y, 0x5410);
      operands[step][1] = __byte_perm(words.x, words.y, 0x7632);
      operands[step][2] = __byte_perm(words.z, words.w, 0x5410);
      operands[step][3] = __byte_perm(words.z, words.w, 0x7632);
    }
    pin(operands);
  }

  // What block FP8 has on this stage for the thread's two weight rows.
  __device__ __forceinline__ static float2 load_group_scales(const PackedMatrix& weights, uint32_t stage) {
    if (weights.scale_words == 0) return {1, 1};
    const uint4 words = load_shared(stage + code_bytes(Packing::kBlockFp8) + threadIdx.x / 8 * 16);
    const auto scale = [](uint32_t terms) { return (low_bf16(terms) + high_bf16(terms)) * 0x1p-120F; };
    return threadIdx.x % 8 < 4 ? float2{scale(words.x), scale(words.y)} : float2{scale(words.z), scale(words.w)};
  }

  // A wide tile has no registers for a second set of sums, so it takes its rows in two halves. The other warpgroup uses
  // the tensor cores while this one adds.
  template <int kRows>
  __device__ __forceinline__ static void multiply(const MatmulParams& matmul, const Item& item, Ring& ring, int blocks,
                                                  int /*warpgroup*/, Sums<kRows>& sums) {
    constexpr int kPartRows = kRows <= 128 ? kRows : kRows / 2;
    Sums<kPartRows> part = {};
#pragma unroll 1
    for (; blocks > 0; blocks -= kStageBlocks, ring.advance()) {
      ring.await_full();
      uint32_t operands[kSteps][4];
      load_operands(matmul.weights, ring.weights(), blocks > 1, operands);
      const float2 scales = load_group_scales(matmul.weights, ring.weights());
#pragma unroll
      for (int first = 0; first < kRows; first += kPartRows) {
        const uint32_t x = ring.x() + first * kRowBytes;
        pin(part);
        begin_wgmma();
        wgmma_fp8<false>(part, operands[0], describe_operand(x, 0));
#pragma unroll
        for (int step = 1; step < kSteps; ++step) wgmma_fp8(part, operands[step], describe_operand(x, step));
        commit_wgmma();
        await_wgmma();
        pin(part);
        if (first + kPartRows == kRows) ring.release(ring.free());
        for_each_sum<kPartRows>([&](int j, int i) {
          sums[first / 8 + j][i] = fmaf(part[j][i], i < 2 ? scales.x : scales.y, sums[first / 8 + j][i]);
        });
        pin(sums);
      }
    }
    const int first_of_thread = 2 * (threadIdx.x % 4);
    const float* x_scales = matmul.x_scales + item.first_row + first_of_thread;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const int row = i / 2 * 8 + i % 2;
      const float scale = row < item.rows - first_of_thread ? x_scales[row] : 0.0F;
      sums[i / 2][i % 2] *= scale;
      sums[i / 2][2 + i % 2] *= scale;
    }
  }
#endif
};

}  // namespace

Fp8Rows round_to_fp8(Queue& queue, Workspace& workspace, const Rows& x) {
  const int columns = round_up(x.width, kFp8GroupColumns);
  const Fp8Rows out{workspace.take_rows(x.count, columns / 2, Element::kBf16), workspace.take<float>(x.count)};
  const int threads = std::min(round_up(columns / kRunColumns, kWarpSize), kMaxRoundThreads);
  queue.launch("round to FP8", round_kernel, x.count, threads, 0, x, out);
  return out;
}

Sm90Kernel sm90_fp8_kernel(int tile_rows) { return find_kernel<Fp8Arithmetic, kFp8TileRows>(tile_rows); }

}  // namespace stretto::cuda
