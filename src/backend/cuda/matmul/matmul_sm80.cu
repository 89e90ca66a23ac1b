// The matmul for every supported GPU: eight warps multiply with mma.sync, while a few more fill a ring of stages with
// cp.async. A tensor core has only two of the eight, which would leave it idle if they also had to copy.
#include "backend/cuda/matmul/bf16_sm80.cuh"
#include "backend/cuda/matmul/ring.cuh"
#include "backend/cuda/matmul/splits.cuh"

namespace stretto::cuda {
namespace {

constexpr int resident_blocks(int tile_rows) { return tile_rows <= kMaxSm80PairedRows ? 2 : 1; }
constexpr int copying_threads(int tile_rows) { return kWarpgroupThreads / resident_blocks(tile_rows); }

// One copying thread's part of an item's blocks of weights and of their columns of x.
template <Packing kPacking, int kRows>
class BlockCopier {
 public:
  __device__ BlockCopier(const MatmulParams& matmul, const Item& item)
      : matmul_(matmul),
        weights_(block_data(matmul.weights, item.tile, item.first_block) + thread() * 16),
        column_(item.first_block * kBlockColumns + thread() % 8 * 8),
        x_(row_of<uint16_t>(matmul.x, item.first_row) + column_),
        rows_(item.rows - thread() / 8) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      row_starts_[pass] = min(pass * kPassRows + thread() / 8, item.rows - 1) * matmul.x.stride;
    }
  }

  // Copies the next block to its `place` in the ring's stage. The sums of rows past the item's are never stored, so
  // those may hold anything. Unless the block is kWhole, what lies past the matrix's end arrives as zeros, which takes
  // several times the instructions.
  template <bool kWhole>
  __device__ __forceinline__ void copy_next(const Ring& ring, int place) {
    const PackedMatrix& weights = matmul_.weights;
    const auto copy = [](uint32_t to, const void* from, int bytes) {
      kWhole ? copy_piece(to, from) : copy_async(to, from, bytes);
    };
    const bool exists = kWhole || column_ < weights.blocks * kBlockColumns;
    const std::byte* from = exists ? weights_ : weights_ - weights.block_bytes;
    const uint32_t to = ring.weights() + place * weights.block_bytes + thread() * 16;
#pragma unroll
    for (int at = 0; at < code_bytes(kPacking) + kMaxScaleBytes; at += kThreads * 16) {
      if (at < code_bytes(kPacking) || at + thread() * 16 < weights.block_bytes)
        copy(to + at, from + at, exists ? 16 : 0);
    }
    const int bytes = 2 * max(0, min(8, weights.inputs - column_));
    const uint16_t* x = kWhole || bytes > 0 ? x_ : x_ - column_;
    const uint32_t x_to = ring.x() + place * kRows * kRowBytes + swizzled(thread() / 8, thread() % 8);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (is_wide(kRows) || pass * kPassRows < rows_)
        copy(x_to + pass * kPassRows * kRowBytes, x + row_starts_[pass], bytes);
    }
    weights_ += weights.block_bytes;
    column_ += kBlockColumns;
    x_ += kBlockColumns;
  }

 private:
  static constexpr int kThreads = copying_threads(kRows);
  static constexpr int kPassRows = kThreads / 8;  // Eight threads copy a block's part of a row.
  static constexpr int kPasses = ceil_div(kRows, kPassRows);
  static constexpr int kMaxScaleBytes =
      kPacking == Packing::kBf16 || kPacking == Packing::kFp8 ? 0 : Codes<kPacking>::kGroups * kScalePlaneBytes;

  __device__ static int thread() { return threadIdx.x % kThreads; }

  const MatmulParams& matmul_;
  const std::byte* weights_;
  int column_;
  const uint16_t* x_;
  int rows_;
  uint32_t row_starts_[kPasses];
};

// The copies run ahead through all of this thread block's items, so that the next item's weights arrive while this
// one's outputs are stored.
template <Packing kPacking, int kRows>
__device__ __forceinline__ void fill_stages(const MatmulParams& matmul, Ring ring) {
  constexpr int kStageBlocks = sm80_stage_blocks(kPacking, kRows);
#pragma unroll 1
  for (int index = blockIdx.x; index < matmul.dealt_items; index += gridDim.x) {
    const Item item = item_at<kRows>(matmul, index);
    BlockCopier<kPacking, kRows> copier(matmul, item);
#pragma unroll 1
    for (int block = item.first_block; block < item.end_block; block += kStageBlocks, ring.advance()) {
      ring.await_free();
      if ((block + kStageBlocks) * kBlockColumns <= matmul.weights.inputs) {
#pragma unroll
        for (int place = 0; place < kStageBlocks; ++place) copier.template copy_next<true>(ring, place);
      } else {
#pragma unroll 1
        for (int place = 0; place < kStageBlocks; ++place) copier.template copy_next<false>(ring, place);
      }
      arrive_after_copies(ring.full());
    }
  }
  commit_copies();
  await_copies<0>();
}

template <Packing kPacking, bool kF16Scales, int kRows>
__device__ __forceinline__ void multiply_split(const PackedMatrix& weights, Ring& ring, int blocks, Sums<kRows>& sums) {
  constexpr int kStageBlocks = sm80_stage_blocks(kPacking, kRows);
  BlockMultiplier<kPacking, kF16Scales, kRows> multiplier;
  const auto leave_stage = [&] {
    ring.release(ring.free());
    ring.advance();
  };
#pragma unroll 1
  for (;; leave_stage()) {
    ring.await_full();
#pragma unroll
    for (int place = 0; place < kStageBlocks; ++place) {
      multiplier.multiply(weights, ring.weights() + place * weights.block_bytes, ring.x() + place * kRows * kRowBytes,
                          sums);
    }
    if ((blocks -= kStageBlocks) <= 0) break;
  }
  multiplier.finish(ring.x(), sums);
  leave_stage();
}

template <Packing kPacking, int kRows>
__global__ void __launch_bounds__(kTileThreads + copying_threads(kRows), resident_blocks(kRows))
    matmul_kernel(const __grid_constant__ MatmulParams matmul) {
  extern __shared__ __align__(1024) std::byte shared[];
  Ring ring(matmul, shared_address(shared));
  if (threadIdx.x < matmul.stages) {
    init_barrier(ring.full() + threadIdx.x * kStageBarrierBytes, copying_threads(kRows));
    init_barrier(ring.free() + threadIdx.x * kStageBarrierBytes, matmul.lanes_free ? kTileThreads : kTileWarps);
  }
  __syncthreads();
  begin_kernel();
  // The shuffle tells the compiler that branches on this do not diverge.
  if (__shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0) >= kTileWarps)
    return fill_stages<kPacking, kRows>(matmul, ring);
  for (int index = blockIdx.x; index < matmul.dealt_items; index += gridDim.x) {
    run_item<Kernels::kSm80, kPacking, kRows>(
        matmul, item_at<kRows>(matmul, index), [&](int blocks, Sums<kRows>& sums) {
          if (has_f16_scales<kPacking>(matmul.weights)) {
            multiply_split<kPacking, true, kRows>(matmul.weights, ring, blocks, sums);
          } else {
            multiply_split<kPacking, false, kRows>(matmul.weights, ring, blocks, sums);
          }
        });
  }
}

}  // namespace

MatmulKernel<MatmulParams> sm80_matmul_kernel(Packing packing, int tile_rows) {
  return with_packing(packing, [&]<Packing kPacking>() {
    return with_tile_rows<kSm80TileRows>(tile_rows, [&]<int kRows>() {
      return MatmulKernel<MatmulParams>{matmul_kernel<kPacking, kRows>, kTileThreads + copying_threads(kRows)};
    });
  });
}

}  // namespace stretto::cuda
