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

  __device__ Ring(const MatmulParams& matmul, uint32_t shared)
      : matmul_(matmul), first_(shared), last_(shared + matmul.stages * matmul.stage_bytes), written_(shared) {
    // The compiler would otherwise work these out again in each round.
    asm volatile("" : "+r"(first_), "+r"(last_), "+r"(own_weights_), "+r"(own_x_));
    start_item();
#pragma unroll 1
    for (int i = 1; i < matmul.stages; ++i) request();
    if (staggered()) await_stage(false);
  }

  // Calls use(address, decoded) for the next stage, and refills the stage before it. `use` calls `decoded()` between
  // reading the weights and reading x.
  //
  // Warps w and w + 4 share a tensor core. In a wide tile they meet the barrier half a round apart, so that one copies
  // and decodes while the other multiplies. The one that is ahead reads the weights of the stage after the barrier's.
  template <class Use>
  __device__ __forceinline__ void with_next(Use use) {
    const bool ahead = staggered() && second_half_;
    const uint32_t stage = after(written_);
    if (!ahead) {
      await_stage(staggered());
      request();
    }
    use(stage, [&] {
      if (ahead) await_stage(true);
    });
    if (ahead) request();
  }

 private:
  static constexpr int kRowsAtOnce = kTileThreads / 8;

  __device__ bool staggered() const { return pairs_warps(kRows) && matmul_.stages > kMinStages; }

  __device__ void await_stage(bool and_next) const {
    static_assert(kSm80MaxStages == kMinStages + 1);
    if (and_next || matmul_.stages == kMinStages) await_copies<kMinStages - 2>();
    await_copies<kSm80MaxStages - 2>();
    sync_tile_threads();
  }

  __device__ void start_item() {
    const Item item = find_item<kRows>(matmul_, turn_++);
    block_ = item.first_block;
    end_ = item.end_block;
    weights_ = block_data(matmul_.weights, item.tile, block_) + threadIdx.x * 16;
    x_ = row_of<uint16_t>(matmul_.x, item.first_row + threadIdx.x / 8) + own_column();
    rows_ = item.rows - threadIdx.x / 8;
    whole_end_ = min(end_, matmul_.weights.inputs / kBlockColumns);
  }

  __device__ int own_column() const { return block_ * kBlockColumns + threadIdx.x % 8 * 8; }

  // Rows past the item's keep what was there: their sums are never stored. Unless the block is kWhole, what lies past
  // the matrix's end arrives as zeros, which takes several times the instructions.
  template <bool kWhole>
  __device__ void copy_block(int place) {
    const PackedMatrix& weights = matmul_.weights;
    const auto copy = [](uint32_t to, const void* from, int bytes) {
      kWhole ? copy_piece(to, from) : copy_async(to, from, bytes);
    };
    const bool exists = kWhole || place == 0 || block_ < end_;
    const std::byte* from = exists ? weights_ : weights_ - weights.block_bytes;
    const uint32_t to = written_ + place * weights.block_bytes + own_weights_;
#pragma unroll
    for (int at = 0; at < code_bytes(kPacking); at += kCodePlaneBytes) copy(to + at, from + at, exists ? 16 : 0);
    if (kPacking != Packing::kBf16 && kPacking != Packing::kFp8 &&
        own_weights_ + code_bytes(kPacking) < weights.block_bytes) {
      copy(to + code_bytes(kPacking), from + code_bytes(kPacking), exists ? 16 : 0);
    }
    const int bytes = 2 * max(0, min(8, weights.inputs - own_column()));
    const uint16_t* x = kWhole || bytes > 0 ? x_ : x_ - own_column();
    const uint32_t x_to = written_ + place * kRows * kRowBytes + own_x_;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      if (row < rows_) copy(x_to + row * kRowBytes, x + static_cast<int64_t>(row) * matmul_.x.stride, bytes);
    }
    weights_ += weights.block_bytes;
    x_ += kBlockColumns;
    ++block_;
  }

  __device__ void request() {
    if (block_ + kStageBlocks < whole_end_) {
#pragma unroll
      for (int place = 0; place < kStageBlocks; ++place) copy_block<true>(place);
    } else if (block_ < end_) {
#pragma unroll
      for (int place = 0; place < kStageBlocks; ++place) copy_block<false>(place);
      if (block_ >= end_) start_item();
    }
    commit_copies();
    written_ = after(written_);
  }

  __device__ uint32_t after(uint32_t stage) const {
    stage += matmul_.stage_bytes;
    return stage == last_ ? first_ : stage;
  }

  const MatmulParams& matmul_;
  uint32_t first_;
  uint32_t last_;                       // The end of the last stage.
  int own_weights_ = threadIdx.x * 16;  // Where this thread copies to, within a stage.
  int own_x_ = matmul_.x_offset + swizzled(threadIdx.x / 8, threadIdx.x % 8);
  uint32_t written_;  // The stage of the next request.
  bool second_half_ = __shfl_sync(kAllLanes, threadIdx.x, 0) >= kTileThreads / 2;
  int turn_ = 0;
  int block_ = 0;  // Of the weights, for the next request.
  int end_ = 0;
  int whole_end_ = 0;                   // Of the blocks that have all their columns.
  const std::byte* weights_ = nullptr;  // These three are this thread's part.
  const uint16_t* x_ = nullptr;
  int rows_ = 0;
};

template <Packing kPacking, bool kF16Scales, int kRows>
__device__ __forceinline__ void multiply_split(const MatmulParams& matmul, Ring<kPacking, kRows>& ring, int blocks,
                                               Sums<kRows>& sums) {
  constexpr int kStageBlocks = Ring<kPacking, kRows>::kStageBlocks;
  BlockMultiplier<kPacking, kF16Scales, kRows> multiplier;
  uint32_t last_x = 0;
#pragma unroll 1
  for (; blocks > 0; blocks -= kStageBlocks) {
    ring.with_next([&](uint32_t stage, auto decoded) {
      last_x = stage + matmul.x_offset;
#pragma unroll
      for (int place = 0; place < kStageBlocks; ++place) {
        multiplier.multiply(matmul.weights, stage + place * matmul.weights.block_bytes,
                            last_x + place * kRows * kRowBytes, sums, decoded);
      }
    });
  }
  multiplier.finish(last_x, sums);
}

template <Packing kPacking, int kRows>
__global__ void __launch_bounds__(kTileThreads, pairs_warps(kRows) ? 1 : 2)
    matmul_kernel(const __grid_constant__ MatmulParams matmul) {
  extern __shared__ __align__(1024) std::byte shared[];
  begin_kernel();
  Ring<kPacking, kRows> ring(matmul, shared_address(shared));
  for (int index = blockIdx.x; index < matmul.dealt_items; index += gridDim.x) {
    run_item<kRows>(matmul, item_at<kRows>(matmul, index), [&](int blocks, Sums<kRows>& sums) {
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
