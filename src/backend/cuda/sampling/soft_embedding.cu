// Soft embeddings of wide beliefs, and their matmul for sm_80.
#include <algorithm>

#include "backend/cuda/sampling/shares.cuh"

namespace stretto::cuda {
namespace {

// A warp takes this many rows and columns.
constexpr int kWarpTile = 64;
constexpr int kThreads = kMaxTileRows / kWarpTile * (kBeliefColumns / kWarpTile) * kWarpSize;
constexpr int kStepTokens = kShareStepTokens;
constexpr int kGroupSteps = kGroupTokens / kStepTokens;
constexpr int kStages = 4;
constexpr int kShareBytes = kMaxTileRows * kShareRowBytes;
constexpr int kWeightRowBytes = kBeliefColumns * 2;
constexpr int kStageBytes = kShareBytes + kStepTokens * kWeightRowBytes;
static_assert(kStages * kStageBytes <= kPortableSharedBytes && kGroupTokens == kTileRows);

// Where the 16 bytes `piece` of a row lie, so that eight rows cover all banks.
__device__ int weight_offset(int token, int piece) { return token * kWeightRowBytes + (piece ^ token % 8) * 16; }

__global__ void __launch_bounds__(kSliceWarps* kWarpSize) share_kernel(ScoringTile tile, BeliefMatmul matmul) {
  release_next_kernel();
  const int row = matmul.tile_rows[blockIdx.y];
  const RowReader reader(tile, row);
  await_inputs();
  if (reader.request.shares_while_drawing()) return;
  const int first_group = slice_of_warp() * kSliceGroups;
  const Belief belief = tile.beliefs[row];
  float4 fetched[kSliceGroups];
#pragma unroll
  for (int i = 0; i < kSliceGroups; ++i) fetched[i] = reader.fetch(first_group + i);
#pragma unroll
  for (int i = 0; i < kSliceGroups; ++i) {
    if (first_group + i >= tile.groups) return;
    store_shares(matmul, reader.request, reader.logits(first_group + i, fetched[i]), belief.largest, belief.floor);
  }
}

// Fills the stages, one step after another. Quantized weights are decoded on the way, a step after they were fetched,
// so that nothing waits for L2.
template <Packing kPacking>
class StageFiller {
 public:
  __device__ StageFiller(const BeliefMatmul& matmul, int first_step) : matmul_(matmul) { fetch(first_step); }

  __device__ __forceinline__ void request(int step, std::byte* stage) {
    const std::byte* shares = matmul_.shares + static_cast<int64_t>(step) * matmul_.rows * kShareRowBytes;
#pragma unroll
    for (int first = 0; first < kShareBytes; first += kThreads * 16) {
      const int at = first + threadIdx.x * 16;
      if (at < matmul_.rows * kShareRowBytes) copy_async(shared_address(stage) + at, shares + at);
    }

    const PackedMatrix& head = matmul_.head;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      std::byte* to = stage + kShareBytes + weight_offset(token(i), piece());
      if constexpr (kPacking == Packing::kBf16) {
        copy_async(shared_address(to), block(step / kGroupSteps) + step % kGroupSteps * kStepTokens * kRowBytes +
                                           swizzled(operand_row(token(i)), piece() % 8));
      } else {
        *reinterpret_cast<uint4*>(to) = chunks_[i].decode(head, token(i), piece() % 8);
      }
    }
    if (step + 1 < head.tiles * kGroupSteps) fetch(step + 1);

    constexpr int kTilesAhead = 2;
    const int line = (threadIdx.x / kPieces * 8 + piece() % 8) * 128;
    if (step % kGroupSteps == 0 && step / kGroupSteps + kTilesAhead < head.tiles && line < head.block_bytes) {
      prefetch_to_l2(block(step / kGroupSteps + kTilesAhead) + line);
    }
  }

 private:
  static constexpr int kPieces = kBeliefColumns / 8;
  static constexpr int kTokens = kStepTokens * kPieces / kThreads;  // Neighbours, whose codes share words.

  __device__ static int piece() { return threadIdx.x % kPieces; }
  __device__ static int token(int i) { return threadIdx.x / kPieces * kTokens + i; }

  __device__ const std::byte* block(int tile) const {
    const PackedMatrix& head = matmul_.head;
    const int index =
        min(static_cast<int>(blockIdx.x) * (kBeliefColumns / kBlockColumns) + piece() / 8, head.blocks - 1);
    return head.data + (static_cast<int64_t>(tile) * head.blocks + index) * head.block_bytes;
  }

  __device__ __forceinline__ void fetch(unsigned step) {
    if constexpr (kPacking != Packing::kBf16) {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        chunks_[i] = Chunk<kPacking>(matmul_.head, block(step / kGroupSteps),
                                     step % kGroupSteps * kStepTokens + token(i), piece() % 8);
      }
    }
  }

  const BeliefMatmul& matmul_;
  Chunk<kPacking> chunks_[kTokens];
};

// A warp's operands for 16 tokens.
struct Operands {
  uint32_t shares[kWarpTile / 16][4];
  uint32_t weights[kWarpTile / 16][4];

  __device__ void load(uint32_t stage, int half, int first_row, int first_column) {
    const unsigned lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kWarpTile / 16; ++i) {
      load_matrices(shares[i],
                    stage + (first_row + i * 16) * kShareRowBytes + share_offset(lane % 16, 2 * half + lane / 16));
      load_matrices_transposed(weights[i], stage + kShareBytes + half * 16 * kWeightRowBytes + first_column * 2 +
                                               weight_offset(lane % 16, 2 * i + lane / 16));
    }
  }

  __device__ void multiply(float (&sums)[kWarpTile / 16][kWarpTile / 8][4]) const {
#pragma unroll
    for (int i = 0; i < kWarpTile / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpTile / 8; ++j)
        mma(sums[i][j], shares[i], weights[j / 2][j % 2 * 2], weights[j / 2][j % 2 * 2 + 1]);
    }
  }
};

template <Packing kPacking>
__global__ void __launch_bounds__(kThreads) matmul_kernel(const __grid_constant__ BeliefMatmul matmul) {
  extern __shared__ uint4 shared[];
  begin_kernel();
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int first_row = warp / 2 * kWarpTile;
  const int first_column = warp % 2 * kWarpTile;
  const bool active = first_row < matmul.rows;
  const unsigned first_step = blockIdx.y * matmul.run_groups * kGroupSteps;
  const unsigned end_step = min((blockIdx.y + 1) * matmul.run_groups, matmul.head.tiles) * kGroupSteps;
  const auto stage = [&](unsigned step) { return reinterpret_cast<std::byte*>(shared) + step % kStages * kStageBytes; };
  StageFiller<kPacking> filler(matmul, first_step);
  const auto advance = [&](unsigned step) {
    if (step < end_step) filler.request(step, stage(step));
    commit_copies();
  };

#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) advance(first_step + i);
  await_copies<kStages - 2>();
  __syncthreads();
  float sums[kWarpTile / 16][kWarpTile / 8][4] = {};
  Operands operands[2];
  operands[0].load(shared_address(stage(first_step)), 0, first_row, first_column);
  // Of the two warps that share a tensor core, one makes its requests while the other multiplies.
  const bool requests_first = warp >= kThreads / kWarpSize / 2;
#pragma unroll 1
  for (unsigned step = first_step; step < end_step; ++step) {
    if (requests_first) advance(step + kStages - 1);
    if (active) {
      operands[1].load(shared_address(stage(step)), 1, first_row, first_column);
      operands[0].multiply(sums);
    }
    if (!requests_first) advance(step + kStages - 1);
    await_copies<kStages - 2>();
    __syncthreads();
    if (active) {
      operands[0].load(shared_address(stage(step + 1)), 0, first_row, first_column);
      operands[1].multiply(sums);
    }
  }

#pragma unroll
  for (int i = 0; i < kWarpTile / 8; ++i) {
    const int row = first_row + i * 8 + lane / 4;
    if (row >= matmul.rows) return;
    float* to = matmul.sums + (static_cast<int64_t>(blockIdx.y) * matmul.rows + row) * matmul.padded_columns +
                blockIdx.x * kBeliefColumns + first_column + lane % 4 * 2;
#pragma unroll
    for (int j = 0; j < kWarpTile / 8; ++j) {
      *reinterpret_cast<float2*>(to + j * 8) = {sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]};
    }
  }
}

__global__ void add_runs_kernel(ScoringTile tile, BeliefMatmul matmul) {
  begin_kernel();
  const int row = blockIdx.y;
  const int column = blockIdx.x * kThreads + threadIdx.x;
  if (column >= matmul.head.inputs) return;
  float sum = 0;
  for (int64_t run = 0; run < matmul.runs; ++run)
    sum += matmul.sums[(run * matmul.rows + row) * matmul.padded_columns + column];
  const int tile_row = matmul.tile_rows[row];
  tile.requests[tile_row].soft_embedding[column] = sum / tile.beliefs[tile_row].total;
}

}  // namespace

BeliefMatmul plan_belief_matmul(Queue& queue, Workspace& workspace, const PackedMatrix& head,
                                std::span<const int32_t> rows) {
  if (rows.empty()) return {};
  const int column_tiles = ceil_div(head.inputs, kBeliefColumns);
  const int run_groups = ceil_div(head.tiles, std::max(1, queue.device().sm_count / column_tiles));
  const int runs = ceil_div(head.tiles, run_groups);
  return {.head = head,
          .tile_rows = queue.upload_input(rows),
          .rows = static_cast<int>(rows.size()),
          .run_groups = run_groups,
          .runs = runs,
          .padded_columns = column_tiles * kBeliefColumns,
          .wgmma = queue.device().hopper,
          .shares = workspace.take<std::byte>(rows.size() * head.tiles * kGroupSteps * kShareRowBytes),
          .sums = workspace.take<float>(rows.size() * runs * column_tiles * kBeliefColumns)};
}

void share_beliefs(Queue& queue, const ScoringTile& tile, const BeliefMatmul& matmul) {
  queue.launch("belief_shares", share_kernel, dim3(ceil_div(tile.slices, kSliceWarps), matmul.rows),
               kSliceWarps * kWarpSize, 0, tile, matmul);
}

void embed_beliefs(Queue& queue, const ScoringTile& tile, const BeliefMatmul& matmul) {
  const PackedMatrix& head = matmul.head;
  const dim3 grid(matmul.padded_columns / kBeliefColumns, matmul.runs);
  if (matmul.wgmma) {
    multiply_beliefs_sm90(queue, matmul, grid);
  } else {
    const auto kernel = with_packing(
        head.packing, [&]<Packing kPacking>() -> void (*)(BeliefMatmul) { return matmul_kernel<kPacking>; });
    queue.launch("belief_matmul", kernel, grid, kThreads, kStages * kStageBytes, matmul);
  }
  queue.launch("belief_add_runs", add_runs_kernel, dim3(ceil_div(head.inputs, kThreads), matmul.rows), kThreads, 0,
               tile, matmul);
}

}  // namespace stretto::cuda
