// Hopper's matmul for a few rows, whose time goes into waiting rather than into arithmetic.
//
// The warps that multiply fetch all the columns of x that they need at once, and can normalize them on the way, which
// saves the norm's launch. A stage then holds only weights, several blocks of them, so that decoding overlaps the chain
// of mma.sync instructions. The bits are those of the other kernels.
#include "backend/cuda/matmul/few_rows.h"
#include "backend/cuda/matmul/pipeline_sm90.cuh"
#include "backend/cuda/ops/norm.cuh"

namespace stretto::cuda {
namespace {

constexpr int kThreads = kTileThreads + kWarpSize;

#if __CUDA_ARCH__ == 900

// The columns of x that this thread block's items multiply, padded to whole blocks of weights.
struct Columns {
  int first;
  int count;
};

__device__ void fetch_rows(const Rows& x, const FewRowsParams& few, Columns columns, uint32_t to) {
  await_inputs();
  release_next_kernel();
#pragma unroll 1
  for (int row = 0; row < x.count; ++row, to += few.row_bytes) {
    const uint16_t* from = row_of<uint16_t>(x, row);
#pragma unroll 1
    for (int column = 8 * threadIdx.x; column < columns.count; column += 8 * kTileThreads) {
      const int present = max(0, min(8, x.width - columns.first - column));
      copy_async(to + 2 * column, present > 0 ? from + columns.first + column : from, 2 * present);
    }
  }
  commit_copies();
  await_copies<0>();
}

// Every block reads the whole of each row, and the first also writes the norm's output, for later ops.
__device__ void normalize_rows(const FewRowsParams& few, Columns columns, std::byte* to) {
  constexpr int kParts = kMaxNormThreads / kTileThreads;  // A thread stands for this many of the norm's.
  constexpr int kQuads = kParts * kNormQuads;
  constexpr int kBatch = 2;
  __shared__ float warp_sums[kFewTileRows][kMaxNormThreads / kWarpSize];
  const Norm& op = few.norm;
  const int threads = norm_threads(op.group);
  int quad_columns[kQuads];
  float4 weights[kQuads];
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    const int thread = i / kNormQuads * kTileThreads + threadIdx.x;
    quad_columns[i] = 4 * (thread < threads ? i % kNormQuads * threads + thread : kNormQuads * threads);
    weights[i] = load_quad<true>(row_of<float>(op.weight, 0), quad_columns[i], op.group, 1);
  }
  await_inputs();
  release_next_kernel();

  const unsigned lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int first = 0; first < op.x.count; first += kBatch) {
    const int rows = op.x.count - first;
    float4 values[kBatch][kQuads] = {};
#pragma unroll
    for (int row = 0; row < kBatch; ++row) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        if (row >= rows || quad_columns[i] >= op.group) continue;
        values[row][i] = *reinterpret_cast<const float4*>(row_of<float>(op.x, first + row) + quad_columns[i]);
      }
    }
#pragma unroll
    for (int row = 0; row < kBatch; ++row) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < kNormQuads; ++i) squares += sum_of_squares(values[row][part * kNormQuads + i]);
        squares = warp_sum(squares);
        if (lane == 0) warp_sums[first + row][part * kTileWarps + threadIdx.x / kWarpSize] = squares;
      }
    }
    sync_tile_threads();
#pragma unroll
    for (int row = 0; row < kBatch; ++row) {
      if (row >= rows) break;
      const float squares = warp_sum(lane < threads / kWarpSize ? warp_sums[first + row][lane] : 0.0F);
      const float inverse = rsqrtf(squares / op.group + op.epsilon);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const int column = quad_columns[i];
        const float4 result = scaled(op, inverse, values[row][i], weights[i], {});
        const uint2 pairs{pack_bf16(result.x, result.y), pack_bf16(result.z, result.w)};
        if (const unsigned place = column - columns.first; place < columns.count) {
          *reinterpret_cast<uint2*>(to + (first + row) * few.row_bytes + 2 * place) = pairs;
        }
        if (blockIdx.x == 0 && column < op.group) {
          *reinterpret_cast<uint2*>(row_of<uint16_t>(op.out, first + row) + column) = pairs;
        }
      }
    }
  }
}

__device__ void prefetch_weights(const WeightPrefetch& next) {
#pragma unroll 1
  for (int run = blockIdx.x; run < next.runs; run += gridDim.x) {
    const int first = run / next.splits * next.blocks + split_start(next.blocks, next.splits, run % next.splits);
#pragma unroll 1
    for (int block = 0; block < next.depth; ++block) {
      prefetch_bulk(next.data + (first + block) * next.block_bytes, static_cast<int>(next.block_bytes));
    }
  }
}

// `x` is this lane's address for ldmatrix in the first block's columns.
template <Packing kPacking, bool kF16Scales>
__device__ __forceinline__ void multiply_split(const PackedMatrix& weights, Ring& ring, uint32_t x, int blocks,
                                               Sums<kFewTileRows>& sums) {
  constexpr int kStageBlocks = few_rows_stage_blocks(kPacking);
  static_assert(!scales_sums(kPacking) || kStageBlocks % kGroupBlocks == 0);
  GroupScale<kPacking> scale;
  const auto multiply = [&](int block) {
    const Codes<kPacking> codes(weights, ring.weights() + block * weights.block_bytes);
    uint32_t rows[2][4];
    for (int half = 0; half < 2; ++half) load_matrices(rows[half], x + (2 * block + half) * kRowBytes / 2);
    if (block % kGroupBlocks == 0) {
      scale.enter(codes);
      scale.template rescale<1>(sums);
    }
    Operands operands;
    codes.template decode<kF16Scales>(operands);
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      mma(sums[0], operands[step], rows[step / 2][step % 2 * 2], rows[step / 2][step % 2 * 2 + 1]);
    }
  };
#pragma unroll 1
  for (; blocks > 0; blocks -= kStageBlocks, x += kStageBlocks * kRowBytes, ring.advance()) {
    ring.await_full();
    if (blocks >= kStageBlocks) {
#pragma unroll
      for (int block = 0; block < kStageBlocks; ++block) multiply(block);
    } else {
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) multiply(block);
    }
    ring.release(ring.free());
  }
  scale.template finish<1>(sums);
}

#endif

// An item has one split: either the matrix has no more, or it is split-K and a block has one item.
template <Packing kPacking>
__global__ void __launch_bounds__(kThreads, 2)
    few_rows_matmul_kernel(const __grid_constant__ MatmulParams matmul, const __grid_constant__ FewRowsParams few) {
#if __CUDA_ARCH__ == 900
  extern __shared__ __align__(1024) std::byte shared[];
  Ring ring = start_ring(matmul, shared_address(shared) + few.ring_offset, 1);
  if (__shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0) == kTileWarps) {
    if (!elect_lane()) return;
    const Ring last = copy_weights<kFewTileRows, few_rows_stage_blocks(kPacking)>(matmul, ring);
    last.await_full();
    return prefetch_weights(few.next);
  }
  Item item = item_at<kFewTileRows>(matmul, blockIdx.x);
  const int blocks = item.end_block - item.first_block;
  const Columns columns{item.first_block * kBlockColumns, blocks * kBlockColumns};
  float2 row_scales = load_row_scales(matmul.weights, item.tile);
  if (few.norm.x.data != nullptr) {
    normalize_rows(few, columns, shared);
  } else {
    fetch_rows(matmul.x, few, columns, shared_address(shared));
  }
  sync_tile_threads();

  // The last row stands in for those that the tile lacks.
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t x = shared_address(shared) + min(lane % 8, item.rows - 1) * few.row_bytes + lane / 8 * 16;
  for (;;) {
    Sums<kFewTileRows> sums = {};
    if (has_f16_scales<kPacking>(matmul.weights)) {
      multiply_split<kPacking, true>(matmul.weights, ring, x, blocks, sums);
    } else {
      multiply_split<kPacking, false>(matmul.weights, ring, x, blocks, sums);
    }
    if (matmul.k_parts > 1) return finish_split_k<Kernels::kSm90, kFewTileRows>(matmul, item, row_scales, sums);
    store_outputs<kFewTileRows>(matmul, item, row_scales, sums);
    __syncwarp();
    item.tile += gridDim.x;
    if (item.tile >= matmul.weights.tiles) return;
    row_scales = load_row_scales(matmul.weights, item.tile);
  }
#endif
}

}  // namespace

MatmulKernel<MatmulParams, FewRowsParams> few_rows_kernel(Packing packing) {
  return with_packing(packing, [&]<Packing kPacking>() {
    return MatmulKernel<MatmulParams, FewRowsParams>{few_rows_matmul_kernel<kPacking>, kThreads};
  });
}

}  // namespace stretto::cuda
