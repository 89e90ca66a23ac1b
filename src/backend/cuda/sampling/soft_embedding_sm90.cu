// The beliefs' matmul with wgmma, transposed: a warpgroup's 64 columns of the head are the A operand, all rows the B.
#include "backend/cuda/matmul/tile.cuh"
#include "backend/cuda/sampling/soft_embedding.h"

#if __CUDA_ARCH__ == 900
#include "backend/cuda/runtime/ptx_sm90.cuh"
#endif

namespace stretto::cuda {
namespace {

constexpr int kPanels = kBeliefColumns / kBlockColumns;
constexpr int kThreads = kPanels * kWarpgroupThreads;
constexpr int kStepTokens = kRowBytes / 2;
constexpr int kPanelBytes = kStepTokens * kRowBytes;
constexpr int kStageBytes = kPanels * kPanelBytes + kMaxTileRows * kRowBytes;
constexpr int kStages = 4;
constexpr int kBarrierBytes = 8;

#if __CUDA_ARCH__ == 900

constexpr int kTileSteps = kTileRows / kStepTokens;
constexpr int kTilesAhead = 2;

// Starts sums[64, rows] += weights[16, 64]^T . shares[rows, 16]^T.
__device__ __forceinline__ void multiply(float (&sums)[kMaxTileRows / 8][4], uint64_t weights, uint64_t shares) {
  // clang-format off
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" STRETTO_NAMES_256 "}, "
               "%128, %129, 1, 1, 1, 1, 0;"
               : STRETTO_SUMS_256(0) : "l"(weights), "l"(shares));
  // clang-format on
}

__device__ const std::byte* panel_block(const PackedMatrix& head, int tile, int panel) {
  return block_data(head, tile, min(static_cast<int>(blockIdx.x) * kPanels + panel, head.blocks - 1));
}

// One thread starts a step's copies. BF16 weights come as they lie; of others it asks L2 for a later tile.
template <Packing kPacking>
__device__ void request(const BeliefMatmul& matmul, int step, uint32_t stage, uint32_t barrier) {
  const PackedMatrix& head = matmul.head;
  const int tile = step / kTileSteps;
  const int share_bytes = matmul.rows * kRowBytes;
  arrive_expecting(barrier, (kPacking == Packing::kBf16 ? kPanels * kPanelBytes : 0) + share_bytes);
  for (int panel = 0; panel < kPanels; ++panel) {
    if constexpr (kPacking == Packing::kBf16) {
      copy_bulk(stage + panel * kPanelBytes, panel_block(head, tile, panel) + step % kTileSteps * kPanelBytes,
                kPanelBytes, barrier, cache_policy(true));
    } else if (step % kTileSteps == 0 && tile + kTilesAhead < head.tiles) {
      prefetch_bulk(panel_block(head, tile + kTilesAhead, panel), head.block_bytes);
    }
  }
  copy_bulk(stage + kPanels * kPanelBytes, matmul.shares + static_cast<int64_t>(step) * share_bytes, share_bytes,
            barrier, cache_policy(false));
}

// A thread's part of its warpgroup's panel of a quantized step.
template <Packing kPacking>
class PanelPart {
 public:
  __device__ void fetch(const PackedMatrix& head, int step, int panel) {
    const std::byte* block = panel_block(head, step / kTileSteps, panel);
    __builtin_assume(step >= 0);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      chunks_[i] = Chunk<kPacking>(head, block, step % kTileSteps * kStepTokens + token(i), chunk());
    }
  }

  // Writes BF16. A barrier must come before wgmma reads it.
  __device__ void decode(const PackedMatrix& head, std::byte* to) const {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      *reinterpret_cast<uint4*>(to + swizzled(operand_row(token(i)), chunk())) =
          chunks_[i].decode(head, token(i), chunk());
    }
    publish_shared();
  }

 private:
  static constexpr int kTokens = kPanelBytes / sizeof(uint4) / kWarpgroupThreads;

  __device__ static int chunk() { return threadIdx.x % 8; }
  __device__ static int token(int i) { return threadIdx.x % kWarpgroupThreads / 8 * kTokens + i; }

  Chunk<kPacking> chunks_[kTokens];
};

#endif

template <Packing kPacking>
__global__ void __launch_bounds__(kThreads) matmul_kernel(const __grid_constant__ BeliefMatmul matmul) {
#if __CUDA_ARCH__ == 900
  extern __shared__ __align__(1024) std::byte shared[];
  const auto stage = [&](unsigned i) { return shared_address(shared) + i % kStages * kStageBytes; };
  const auto barrier = [&](unsigned i) { return stage(0) + kStages * kStageBytes + i % kStages * kBarrierBytes; };
  const int first_tile = blockIdx.y * matmul.run_groups;
  const int steps = min(matmul.run_groups, matmul.head.tiles - first_tile) * kTileSteps;
  const int panel = threadIdx.x / kWarpgroupThreads;
  PanelPart<kPacking> part;  // Fetched a step before it is decoded, so that nothing waits for L2.
  if constexpr (kPacking != Packing::kBf16) part.fetch(matmul.head, first_tile * kTileSteps, panel);
  const auto refill = [&](int i) {
    if (i >= steps) return;
    const int step = first_tile * kTileSteps + i;
    if (threadIdx.x == 0) request<kPacking>(matmul, step, stage(i), barrier(i));
    __syncwarp();
    if constexpr (kPacking != Packing::kBf16) {
      part.decode(matmul.head, shared + i % kStages * kStageBytes + panel * kPanelBytes);
      if (i + 1 < steps) part.fetch(matmul.head, step + 1, panel);
    }
  };
  if (threadIdx.x < kStages) init_barrier(barrier(threadIdx.x), 1);
  publish_shared();
  __syncthreads();

  begin_kernel();
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) refill(i);
  __syncthreads();
  float sums[kMaxTileRows / 8][4] = {};
  pin(sums);
  for (int i = 0; i < steps; ++i) {
    await_phase(barrier(i), i / kStages % 2);
    begin_wgmma();
#pragma unroll
    for (int run = 0; run < kStepTokens / 16; ++run) {
      multiply(sums, describe_transposed(stage(i) + panel * kPanelBytes, run),
               describe_operand(stage(i) + kPanels * kPanelBytes, run));
    }
    commit_wgmma();
    await_wgmma<1>();
    __syncthreads();  // The step before is done with its stage.
    refill(i + kStages - 1);
  }
  await_wgmma();
  pin(sums);

  const int lane = threadIdx.x % kWarpSize;
  float* first = matmul.sums + static_cast<int64_t>(blockIdx.y) * matmul.rows * matmul.padded_columns +
                 blockIdx.x * kBeliefColumns + threadIdx.x / kWarpSize * 16 + lane / 4;
#pragma unroll
  for (int group = 0; group < kMaxTileRows / 8; ++group) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = group * 8 + lane % 4 * 2 + i % 2;
      if (row < matmul.rows) first[row * matmul.padded_columns + i / 2 * 8] = sums[group][i];
    }
  }
#endif
}

}  // namespace

void multiply_beliefs_sm90(Queue& queue, const BeliefMatmul& matmul, dim3 grid) {
  const auto kernel = with_packing(
      matmul.head.packing, [&]<Packing kPacking>() -> void (*)(BeliefMatmul) { return matmul_kernel<kPacking>; });
  queue.launch("belief_matmul", kernel, grid, kThreads, kStages * (kStageBytes + kBarrierBytes), matmul);
}

}  // namespace stretto::cuda
