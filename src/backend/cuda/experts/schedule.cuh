// How a thread block of the experts' kernel finds its items, and tells its warps of them.
#pragma once

#include "backend/cuda/experts/kernel.h"
#include "backend/cuda/runtime/barriers.cuh"
#include "backend/cuda/runtime/ptx.cuh"

namespace stretto::cuda {

// Tickets on their way from the scheduler to the other warps. Whole warps make each call.
class Tickets {
 public:
  __device__ Tickets(Board& board, bool lanes_arrive) : board_(board), lanes_arrive_(lanes_arrive) {}

  __device__ void initialize(int readers) const {
    if (threadIdx.x >= kTickets) return;
    init_barrier(shared_address(&board_.posted[threadIdx.x]), 1);
    init_barrier(shared_address(&board_.taken[threadIdx.x]), lanes_arrive_ ? readers * kWarpSize : readers);
  }

  __device__ void post(const Ticket& ticket) {
    const unsigned slot = count_ % kTickets;
    await_phase(shared_address(&board_.taken[slot]), count_++ / kTickets % 2 ^ 1);
    if (threadIdx.x % kWarpSize == 0) {
      board_.tickets[slot] = ticket;
      arrive(shared_address(&board_.posted[slot]));
    }
    __syncwarp();
  }

  __device__ Ticket take() {
    const unsigned slot = count_ % kTickets;
    await_phase(shared_address(&board_.posted[slot]), count_++ / kTickets % 2);
    Ticket ticket = board_.tickets[slot];
    // The shuffles tell the compiler that branches on these do not diverge.
    ticket.phase = __shfl_sync(kAllLanes, ticket.phase, 0);
    ticket.rows = __shfl_sync(kAllLanes, ticket.rows, 0);
    __syncwarp();
    if (lanes_arrive_ || threadIdx.x % kWarpSize == 0) arrive(shared_address(&board_.taken[slot]));
    return ticket;
  }

 private:
  Board& board_;
  bool lanes_arrive_;
  unsigned count_ = 0;
};

// Turns the number of an item into its ticket. One warp has it, and all its lanes make each call.
class Schedule {
 public:
  __device__ Schedule(const ExpertsParams& params, Board& board)
      : params_(params), starts_(reinterpret_cast<RunStart*>(&board + 1)) {}

  __device__ Ticket find(int index) {
#pragma unroll 1
    for (int phase = 0; phase < kPhases; ++phase) {
      if (is_routed(phase)) await_routing();
      const int tiles = params_.matmuls[phase].weights.tiles;
      const int items = tiles * (is_routed(phase) ? routed_groups_ : params_.shared_groups);
      if (index < items) {
        const int group = index / tiles;
        const int tile = index - group * tiles;
        return is_routed(phase) ? routed_item(phase, group, tile, tiles) : shared_item(phase, group, tile);
      }
      index -= items;
    }
    return {};
  }

  __device__ void await_routing() {
    if (routed_groups_ > 0) return;
    if (!params_.settled) await_inputs();
    const int experts = params_.routed.experts;
#pragma unroll 8
    for (int expert = lane(); expert < experts; expert += kWarpSize) starts_[expert].row = params_.routed.loads[expert];
    __syncwarp();

    // Each lane takes a stretch of experts.
    const int stretch = ceil_div(experts, kWarpSize);
    const int first = lane() * stretch;
    const int end = min(first + stretch, experts);
    RunStart own{};
    for (int expert = first; expert < end; ++expert) add_run(own, starts_[expert].row);
    RunStart start{sum_of_lower_lanes(own.row), sum_of_lower_lanes(own.group)};
    for (int expert = first; expert < end; ++expert) {
      const int rows = starts_[expert].row;
      starts_[expert] = start;
      add_run(start, rows);
    }
    if (lane() == kWarpSize - 1) starts_[experts] = start;
    __syncwarp();
    routed_groups_ = starts_[experts].group;
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ static int sum_of_lower_lanes(int value) {
    int sum = value;
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int below = __shfl_up_sync(kAllLanes, sum, step);
      if (lane() >= step) sum += below;
    }
    return sum - value;
  }

  __device__ void add_run(RunStart& start, int rows) const {
    start.row += rows;
    start.group += rows <= params_.group_rows ? rows > 0 : ceil_div(rows, params_.group_rows);
  }

  __device__ Ticket shared_item(int phase, int group, int tile) const {
    const int first_row = group * params_.group_rows;
    return {.phase = phase,
            .tile = tile,
            .first_row = first_row,
            .rows = min(params_.routed.rows - first_row, params_.group_rows),
            .group = group,
            .reads_once = params_.shared_groups == 1};
  }

  __device__ Ticket routed_item(int phase, int group, int tile, int tiles) const {
    int earlier = 0;
#pragma unroll 4
    for (int i = lane(); i < params_.routed.experts; i += kWarpSize) earlier += starts_[i + 1].group <= group;
    const int expert = __reduce_add_sync(kAllLanes, earlier);
    const RunStart start = starts_[expert];
    const int load = starts_[expert + 1].row - start.row;
    const int skipped = (group - start.group) * params_.group_rows;
    return {.phase = phase,
            .tile = expert * tiles + tile,
            .first_row = start.row + skipped,
            .rows = min(load - skipped, params_.group_rows),
            .group = params_.shared_groups + group,
            .first_member = expert * params_.routed.rows + skipped,
            .reads_once = load <= params_.group_rows};
  }

  const ExpertsParams& params_;
  RunStart* starts_;
  int routed_groups_ = 0;  // Once routing is known, there is at least one.
};

}  // namespace stretto::cuda
