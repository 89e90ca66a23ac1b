// All the matmuls of a layer of experts in one launch, for both kernel sets.
//
// In each thread block, one warp claims items and copies their weights, others gather their rows, and eight multiply.
// An item of a down projection waits only for the inner rows of its own group, so memory never idles between the
// matmuls. That wait ends, since it is for items that were handed out earlier.
//
// A `Block` says at which widths it multiplies and how (multiply, kWgmma), how a stage is laid out at each
// (stage_blocks, x_boxes, x_start), how many warps gather (kRowWarps), and how weights are copied (copy_weights,
// kWeightArrivals).
#pragma once

#include "backend/cuda/experts/schedule.cuh"
#include "backend/cuda/matmul/ring.cuh"
#include "backend/cuda/matmul/rounding.cuh"
#include "backend/cuda/matmul/tile.cuh"

namespace stretto::cuda {

template <class Block>
inline constexpr int kExpertsThreads = (kTileWarps + 1 + Block::kRowWarps) * kWarpSize;

// Calls visit.template operator()<width>(), for the least of the block's widths that holds `rows`.
template <class Block, int kIndex = 0, class Visit>
__device__ __forceinline__ void with_width(int rows, Visit visit) {
  constexpr int kWidth = Block::width(kIndex);
  if constexpr (kIndex + 1 < Block::kWidths) {
    if (rows > kWidth) return with_width<Block, kIndex + 1>(rows, visit);
  }
  visit.template operator()<kWidth>();
}

template <class Block>
__device__ __forceinline__ void schedule_items(const ExpertsParams& params, Board& board, Tickets tickets, Ring ring) {
  constexpr int kDealtRounds = 2;
  constexpr int kClaimBlocks = 4;
  Schedule schedule(params, board);
  Block::prefetch(params);
  int index = blockIdx.x;
#pragma unroll 1
  for (int round = 1;; ++round) {
    const Ticket ticket = schedule.find(index);
    tickets.post(ticket);
    if (ticket.rows == 0) return;
    int stage_blocks = 0;
    with_width<Block>(ticket.rows, [&]<int kRows>() { stage_blocks = Block::stage_blocks(kRows); });
    const PackedMatrix& weights = params.matmuls[ticket.phase].weights;
    const uint64_t policy = cache_policy(ticket.reads_once);
    const int block_bytes = weights.block_bytes;
    const std::byte* from = block_data(weights, ticket.tile, 0);
    int left = weights.blocks;
    const auto copy_until = [&](int end) {
#pragma unroll 1
      for (; left > end; left -= stage_blocks, from += stage_blocks * block_bytes, ring.advance()) {
        ring.await_free();
        Block::copy_weights(ring, from, min(left, stage_blocks) * block_bytes, policy);
      }
    };
    copy_until(kClaimBlocks);
    // The first rounds are dealt in turn, or a block that starts with nothing to do would claim all of a small layer.
    // The answer to a claim comes while the item's last weights are copied.
    index += gridDim.x;
    int claimed = 0;
    if (round >= kDealtRounds) {
      schedule.await_routing();
      index = kDealtRounds * gridDim.x;
      if (threadIdx.x % kWarpSize == 0) claimed = atomicAdd(params.claims, 1);
    }
    copy_until(0);
    index += __shfl_sync(kAllLanes, claimed, 0);
  }
}

// What each warp adds to ExpertsParams::finished for a tile, and for the rounding of a group that has all its tiles.
__device__ __forceinline__ void report_finished(int* finished) {
  __syncwarp();
  if (threadIdx.x % kWarpSize == 0) asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(finished) : "memory");
}

__device__ __forceinline__ void await_finished(const int* finished, int warps) {
  for (int seen = 0; seen < warps;) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(finished) : "memory");
  }
}

template <class Block, int kRows>
__device__ __forceinline__ void gather_item(const ExpertsParams& params, const Ticket& ticket, int warp, Ring& ring) {
  constexpr int kPassRows = Block::kRowWarps * kWarpSize / 8;  // Eight lanes copy a stage's part of a row.
  constexpr int kPasses = ceil_div(kRows, kPassRows);
  const MatmulParams& matmul = params.matmuls[ticket.phase];
  const int piece = threadIdx.x % 8;
  const int first = warp * (kWarpSize / 8) + threadIdx.x % kWarpSize / 8;
  const int rows = ticket.rows - first;

  uint32_t sources[kPasses];
  if (ticket.phase == kExpertsUp) {
    const int* members = params.routed.members + ticket.first_member + first;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) sources[i] = i * kPassRows < rows ? members[i * kPassRows] : 0;
#pragma unroll
    for (uint32_t& source : sources) source /= kMaxTopK;
  } else {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) sources[i] = ticket.first_row + first + i * kPassRows;
  }
#pragma unroll
  for (uint32_t& source : sources) source *= matmul.x.stride;

  // A stage's barrier counts a lane only once its copies have landed. Rows past the item's keep what was there: their
  // sums are never stored.
  const auto for_each_row = [&](auto copy) {
    const uint32_t start = Block::template x_start<kRows>(ring);
    const uint32_t swizzles[] = {start + swizzled(first, piece), start + swizzled(first + 4, piece) - 4 * kRowBytes};
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (i * kPassRows < rows) copy(swizzles[i * kPassRows / 4 % 2] + i * kPassRows * kRowBytes, sources[i]);
    }
  };
  constexpr int kBoxes = Block::x_boxes(kRows);
  constexpr int kBoxBytes = kRows * kRowBytes;
  const auto* const x = reinterpret_cast<const uint16_t*>(matmul.x.data);
  const uint16_t* from = x + 8 * piece;
  int columns = matmul.x.width;
#pragma unroll 1
  for (; columns >= kBoxes * kBlockColumns; columns -= kBoxes * kBlockColumns, from += kBoxes * kBlockColumns) {
    ring.await_free();
    for_each_row([&](uint32_t to, uint32_t source) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) copy_piece(to + box * kBoxBytes, from + source + box * kBlockColumns);
    });
    arrive_after_copies(ring.full());
    ring.advance();
  }
  if (columns == 0) return;

  // Columns past the end of a block arrive as zeros.
  ring.await_free();
#pragma unroll 1
  for (int box = 0; columns > 0; ++box, columns -= kBlockColumns, from += kBlockColumns) {
    const int bytes = 2 * max(0, min(8, columns - 8 * piece));
    for_each_row(
        [&](uint32_t to, uint32_t source) { copy_async(to + box * kBoxBytes, bytes > 0 ? from + source : x, bytes); });
  }
  arrive_after_copies(ring.full());
  ring.advance();
}

// Calls visit(place in the runs, row, rank) for each choice of a group.
template <class Block, class Visit>
__device__ __forceinline__ void for_each_member(const ExpertsParams& params, const Ticket& ticket, int warp,
                                                Visit visit) {
#pragma unroll 1
  for (int i = warp * kWarpSize + threadIdx.x % kWarpSize; i < ticket.rows; i += Block::kRowWarps * kWarpSize) {
    const unsigned member = params.routed.members[ticket.first_member + i];
    visit(ticket.first_row + i, member / kMaxTopK, member % kMaxTopK);
  }
}

template <class Block>
__device__ __forceinline__ void gather_items(const ExpertsParams& params, int warp, Tickets tickets, Ring ring) {
  await_inputs();
  release_next_kernel();  // No sooner, or waiting kernels would pile up and take the room of running ones.
#pragma unroll 1
  for (Ticket ticket = tickets.take(); ticket.rows > 0; ticket = tickets.take()) {
    if (is_down(ticket.phase)) {
      const int tiles = params.matmuls[ticket.phase - kSharedDown].weights.tiles;
      await_finished(params.finished + ticket.group, (tiles + (Block::kFp8 && tiles > 0)) * kTileWarps);
    } else if (Block::kFp8 && ticket.phase == kExpertsUp) {
      // Every tile writes the same scales. The fence puts them ahead of this item's stages.
      for_each_member<Block>(params, ticket, warp,
                             [&](int place, int row, int) { params.run_scales[place] = params.row_scales[row]; });
      __threadfence_block();
    }
    with_width<Block>(ticket.rows, [&]<int kRows>() { gather_item<Block, kRows>(params, ticket, warp, ring); });
    if (ticket.phase == kExpertsUp && ticket.tile % params.matmuls[kExpertsUp].weights.tiles == 0) {
      for_each_member<Block>(params, ticket, warp, [&](int place, int row, int rank) {
        params.routed.choices[row * params.routed.top_k + rank].place = place;
      });
    }
  }
  commit_copies();
  await_copies<0>();
}

// Whether this block has finished the last tile of a group. All multiplying threads ask together.
__device__ __forceinline__ bool finishes_last(int* finished, int tiles) {
  sync_tile_threads();
  int before = -1;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(finished), "n"(kTileWarps)
                 : "memory");
  }
  uint32_t last;
  asm volatile("{.reg .pred p, q; setp.eq.s32 p, %1, %2; bar.red.or.pred q, 1, %3, p; selp.u32 %0, 1, 0, q;}"
               : "=r"(last)
               : "r"(before), "r"((tiles - 1) * kTileWarps), "n"(kTileThreads)
               : "memory");
  return last != 0;
}

// A row's scale needs all of the row, so the block that completes a group's inner rows rounds them.
__device__ __forceinline__ void round_group(const MatmulParams& up, const MatmulParams& down, const Ticket& ticket) {
  const Fp8Rows out{down.x, const_cast<float*>(down.x_scales)};
  const int lanes = ticket.rows <= kTileWarps ? kWarpSize : 8;  // For each row.
  const unsigned team = kAllLanes >> (kWarpSize - lanes) << (threadIdx.x % kWarpSize & -lanes);
#pragma unroll 1
  for (int row = threadIdx.x / lanes; row < ticket.rows; row += kTileThreads / lanes) {
    round_row</*kBatch=*/6>(up.out, ticket.first_row + row, out, threadIdx.x & (lanes - 1), lanes,
                            [&](uint32_t largest) { return __reduce_max_sync(team, largest); });
  }
}

template <class Block>
__device__ __forceinline__ void multiply_groups(const ExpertsParams& params, int warpgroup, Tickets tickets,
                                                Ring ring) {
  await_inputs();
#pragma unroll 1
  for (Ticket ticket = tickets.take(); ticket.rows > 0; ticket = tickets.take()) {
    const MatmulParams& matmul = params.matmuls[ticket.phase];
    const Item item{ticket.tile, ticket.first_row, ticket.rows};
    const float2 row_scales = load_row_scales(matmul.weights, item.tile);
    with_width<Block>(item.rows, [&]<int kRows>() {
      Sums<kRows> sums = {};
      Block::template multiply<kRows>(matmul, item, ring, warpgroup, sums);
      store_outputs<kRows>(matmul, item, row_scales, sums);
    });
    __syncwarp();
    if (is_down(ticket.phase)) continue;
    const MatmulParams& down = params.matmuls[ticket.phase + kSharedDown];
    if (down.weights.tiles == 0) continue;
    if constexpr (Block::kFp8) {
      if (!finishes_last(params.finished + ticket.group, matmul.weights.tiles)) continue;
      round_group(matmul, down, ticket);
    }
    report_finished(params.finished + ticket.group);
  }
}

template <class Block>
__device__ __forceinline__ void run_experts(const ExpertsParams& params) {
  extern __shared__ __align__(1024) std::byte shared[];
  const MatmulParams& layout = params.matmuls[0];
  // The shuffle keeps the compiler from working the address out again at each turn of the ring.
  const Ring ring(layout, __shfl_sync(kAllLanes, shared_address(shared), 0), Block::kWgmma);
  Board& board = *reinterpret_cast<Board*>(shared + params.board_offset);
  const Tickets tickets(board, layout.lanes_free);
  tickets.initialize(kTileWarps + Block::kRowWarps);
  if (threadIdx.x < layout.stages) {
    init_barrier(ring.full() + threadIdx.x * kStageBarrierBytes, Block::kWeightArrivals + Block::kRowWarps * kWarpSize);
    init_barrier(ring.free() + threadIdx.x * kStageBarrierBytes, layout.lanes_free ? kTileThreads : kTileWarps);
    Block::publish_barriers();
  }
  __syncthreads();
  // The shuffle tells the compiler that branches on this do not diverge.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  if (warp >= kTileWarps) {
    Block::begin_copying();
    if (warp == kTileWarps) {
      schedule_items<Block>(params, board, tickets, ring);
      commit_copies();
      await_copies<0>();
    } else {
      gather_items<Block>(params, warp - kTileWarps - 1, tickets, ring);
    }
  } else {
    Block::begin_multiplying();
    multiply_groups<Block>(params, warp / 4, tickets, ring);
  }
}

}  // namespace stretto::cuda
