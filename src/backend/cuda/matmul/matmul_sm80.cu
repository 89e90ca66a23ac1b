// The matmul for every supported GPU: all threads copy with cp.async and multiply with mma.sync.
#include "backend/cuda/matmul/bf16_sm80.cuh"

namespace stretto::cuda {
namespace {

// The ring of stages. Its copies run ahead through all of this thread block's items, so that the next item's weights
// arrive while this one's outputs are stored.
template <Packing kPacking, int kRows>
class Ring {
 public:
  static constexpr int kStageBlocks = sm80_stage_blocks(kPacking, kRows);

  __device__ Ring(const MatmulParams& matmul, int items, uint32_t shared)
      : matmul_(matmul), items_(items), first_(shared), written_(shared) {
    start_item();
#pragma unroll 1
    for (int i = 1; i < matmul.stages; ++i) request();
  }

  // Waits for the next stage and returns its address. It stays valid until the next call.
  __device__ uint32_t next() {
    static_assert(kSm80MaxStages == kMinStages + 1);
    if (matmul_.stages == kMinStages) await_copies<kMinStages - 2>();
    await_copies<kSm80MaxStages - 2>();
    __syncthreads();
    request();
    return written_;  // The stage that is refilled next is the oldest.
  }

 private:
  static constexpr int kRowsAtOnce = kTileThreads / 8;

  __device__ void start_item() {
    if (index_ >= items_) return;
    const Item item = find_item<kRows>(matmul_, index_);
    block_ = matmul_.split_starts[item.first_split];
    end_ = matmul_.split_starts[item.end_split];
    weights_ = block_data(matmul_.weights, item.tile, block_) + threadIdx.x * 16;
    x_ = row_of<uint16_t>(matmul_.x, item.first_row + threadIdx.x / 8);
    rows_ = item.rows - threadIdx.x / 8;
  }

  // A block past the matrix's end arrives as zeros. Rows past the item's keep what was there: their sums are never
  // stored.
  __device__ void copy_block(int place) {
    const PackedMatrix& weights = matmul_.weights;
    const bool exists = place == 0 || block_ < end_;
    const std::byte* from = exists ? weights_ : weights_ - weights.block_bytes;
    const uint32_t to = written_ + place * weights.block_bytes + threadIdx.x * 16;
#pragma unroll
    for (int at = 0; at < code_bytes(kPacking); at += kCodePlaneBytes) copy_async(to + at, from + at, exists ? 16 : 0);
    if (threadIdx.x * 16 < weights.block_bytes - code_bytes(kPacking)) {
      copy_async(to + code_bytes(kPacking), from + code_bytes(kPacking), exists ? 16 : 0);
    }
    const int column = block_ * kBlockColumns + threadIdx.x % 8 * 8;
    const int bytes = 2 * max(0, min(8, weights.inputs - column));
    const uint16_t* x = bytes > 0 ? x_ + column : x_;
    const uint32_t x_to =
        written_ + matmul_.x_offset + place * kRows * kRowBytes + swizzled(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      if (row < rows_) copy_async(x_to + row * kRowBytes, x + static_cast<int64_t>(row) * matmul_.x.stride, bytes);
    }
    weights_ += weights.block_bytes;
    ++block_;
  }

  __device__ void request() {
    if (index_ < items_) {
#pragma unroll
      for (int place = 0; place < kStageBlocks; ++place) copy_block(place);
      if (block_ >= end_) {
        index_ += gridDim.x;
        start_item();
      }
    }
    commit_copies();
    written_ += matmul_.stage_bytes;
    if (written_ == first_ + matmul_.stages * matmul_.stage_bytes) written_ = first_;
  }

  const MatmulParams& matmul_;
  int items_;
  uint32_t first_;
  uint32_t written_;        // The stage of the next request.
  int index_ = blockIdx.x;  // The item and the block of weights of the next request.
  int block_ = 0;
  int end_ = 0;
  const std::byte* weights_ = nullptr;  // These three are this thread's part.
  const uint16_t* x_ = nullptr;
  int rows_ = 0;
};

template <Packing kPacking, bool kF16Scales, int kRows>
__device__ __forceinline__ void multiply_split(const MatmulParams& matmul, Ring<kPacking, kRows>& ring, int blocks,
                                               Sums<kRows>& sums) {
  constexpr int kStageBlocks = Ring<kPacking, kRows>::kStageBlocks;
  BlockMultiplier<kPacking, kF16Scales, kRows> multiplier;
  uint32_t stage = 0;
#pragma unroll 1
  for (; blocks > 0; blocks -= kStageBlocks) {
    stage = ring.next();
#pragma unroll
    for (int place = 0; place < kStageBlocks; ++place) {
      multiplier.multiply(matmul.weights, stage + place * matmul.weights.block_bytes,
                          stage + matmul.x_offset + place * kRows * kRowBytes, sums);
    }
  }
  multiplier.finish(stage + matmul.x_offset, sums);
}

template <Packing kPacking, int kRows>
__global__ void __launch_bounds__(kTileThreads, pairs_warps(kRows) ? 1 : 2)
    matmul_kernel(const __grid_constant__ MatmulParams matmul) {
  extern __shared__ __align__(1024) std::byte shared[];
  begin_kernel();
  const int items = count_items(matmul);
  Ring<kPacking, kRows> ring(matmul, items, shared_address(shared));
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    run_item<kRows>(matmul, find_item<kRows>(matmul, index), [&](int blocks, Sums<kRows>& sums) {
      if (has_f16_scales<kPacking>(matmul.weights)) {
        multiply_split<kPacking, true, kRows>(matmul, ring, blocks, sums);
      } else {
        multiply_split<kPacking, false, kRows>(matmul, ring, blocks, sums);
      }
    });
  }
}

}  // namespace

MatmulKernel<MatmulParams> sm80_matmul_kernel(Packing packing, int tile_rows) {
  return with_packing(packing, [&]<Packing kPacking>() {
    return with_tile_rows<kSm80TileRows>(tile_rows, [&]<int kRows>() {
      return MatmulKernel<MatmulParams>{matmul_kernel<kPacking, kRows>, kTileThreads};
    });
  });
}

}  // namespace stretto::cuda
