// The beliefs' product with wgmma, transposed: a warpgroup's 64 columns of the head are the A operand, all rows the B.
#include "backend/cuda/product_tile.cuh"
#include "backend/cuda/scoring_embedding.h"

#if __CUDA_ARCH__ == 900
#include "backend/cuda/ptx_sm90.cuh"
#endif

namespace stretto::cuda {
namespace {

constexpr int kWarpgroupThreads = 4 * kWarpSize;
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
__device__ void request(const BeliefProduct& product, int step, uint32_t stage, uint32_t barrier) {
  const PackedMatrix& head = product.head;
  const int tile = step / kTileSteps;
  const int share_bytes = product.rows * kRowBytes;
  arrive_expecting(barrier, (kPacking == Packing::kBf16 ? kPanels * kPanelBytes : 0) + share_bytes);
  for (int panel = 0; panel < kPanels; ++panel) {
    if constexpr (kPacking == Packing::kBf16) {
      copy_bulk(stage + panel * kPanelBytes, panel_block(head, tile, panel) + step % kTileSteps * kPanelBytes,
                kPanelBytes, barrier, cache_policy(true));
    } else if (step % kTileSteps == 0 && tile + kTilesAhead < head.tiles) {
      prefetch_bulk(panel_block(head, tile + kTilesAhead, panel), head.block_bytes);
    }
  }
  copy_bulk(stage + kPanels * kPanelBytes, product.shares + static_cast<int64_t>(step) * share_bytes, share_bytes,
            barrier, cache_policy(false));
}

// A warpgroup writes its panel of a step as BF16. A barrier must come before wgmma reads it.
template <Packing kPacking>
__device__ __forceinline__ void decode_panel(const PackedMatrix& head, int step, int panel, std::byte* to) {
  constexpr int kThreadTokens = kStepTokens * kRowBytes / sizeof(uint4) / kWarpgroupThreads;
  const std::byte* block = panel_block(head, step / kTileSteps, panel);
  const int chunk = threadIdx.x % 8;
  const int first = threadIdx.x % kWarpgroupThreads / 8 * kThreadTokens;
  __builtin_assume(step >= 0);
  uint4 decoded[kThreadTokens];
#pragma unroll
  for (int i = 0; i < kThreadTokens; ++i) {
    decoded[i] = decode_chunk<kPacking>(head, block, step % kTileSteps * kStepTokens + first + i, chunk);
  }
#pragma unroll
  for (int i = 0; i < kThreadTokens; ++i) {
    *reinterpret_cast<uint4*>(to + swizzled(operand_row(first + i), chunk)) = decoded[i];
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#endif

template <Packing kPacking>
__global__ void __launch_bounds__(kThreads) product_kernel(const __grid_constant__ BeliefProduct product) {
#if __CUDA_ARCH__ == 900
  extern __shared__ __align__(1024) std::byte shared[];
  const auto stage = [&](unsigned i) { return shared_address(shared) + i % kStages * kStageBytes; };
  const auto barrier = [&](unsigned i) { return stage(0) + kStages * kStageBytes + i % kStages * kBarrierBytes; };
  const int first_tile = blockIdx.y * product.run_groups;
  const int steps = min(product.run_groups, product.head.tiles - first_tile) * kTileSteps;
  const int panel = threadIdx.x / kWarpgroupThreads;
  const auto refill = [&](int i) {
    if (i >= steps) return;
    const int step = first_tile * kTileSteps + i;
    if (threadIdx.x == 0) request<kPacking>(product, step, stage(i), barrier(i));
    __syncwarp();
    if constexpr (kPacking != Packing::kBf16) {
      decode_panel<kPacking>(product.head, step, panel, shared + i % kStages * kStageBytes + panel * kPanelBytes);
    }
  };
  if (threadIdx.x < kStages) init_barrier(barrier(threadIdx.x), 1);
  publish_barriers();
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
    for (int part = 0; part < kStepTokens / 16; ++part) {
      multiply(sums, describe_transposed(stage(i) + panel * kPanelBytes, part),
               describe_operand(stage(i) + kPanels * kPanelBytes, part));
    }
    commit_wgmma();
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    __syncthreads();  // The step before is done with its stage.
    refill(i + kStages - 1);
  }
  await_wgmma();
  pin(sums);

  const int lane = threadIdx.x % kWarpSize;
  float* first = product.sums + static_cast<int64_t>(blockIdx.y) * product.rows * product.padded_columns +
                 blockIdx.x * kBeliefColumns + threadIdx.x / kWarpSize * 16 + lane / 4;
#pragma unroll
  for (int group = 0; group < kMaxTileRows / 8; ++group) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = group * 8 + lane % 4 * 2 + i % 2;
      if (row < product.rows) first[row * product.padded_columns + i / 2 * 8] = sums[group][i];
    }
  }
#endif
}

}  // namespace

void multiply_beliefs_sm90(Queue& queue, const BeliefProduct& product, dim3 grid) {
  const auto kernel = with_packing(
      product.head.packing, [&]<Packing kPacking>() -> void (*)(BeliefProduct) { return product_kernel<kPacking>; });
  queue.launch("belief_product", kernel, grid, kThreads, kStages * (kStageBytes + kBarrierBytes), product);
}

}  // namespace stretto::cuda
