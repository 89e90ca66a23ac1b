// What the experts' kernels are told, and how to find them.
#pragma once

#include <cstdint>

#include "backend/cuda/matmul/kernel.h"
#include "backend/routing.h"

namespace stretto::cuda {

inline constexpr int kMaxTopK = 32;  // A lane holds a choice.

// The rows of each expert, as routing leaves them. Their order varies from pass to pass, which row invariance makes
// harmless.
struct ExpertRows {
  ExpertChoice* choices = nullptr;  // [rows, top_k].
  int* loads = nullptr;             // [experts], counted up from zero.
  int* members = nullptr;           // [experts, rows]; the first `loads` of each are row * kMaxTopK + rank.
  int experts = 0;
  int rows = 0;
  int top_k = 0;
};

// The matmuls of a layer, in the order in which their items are handed out. The shared MLP needs no routing, so its
// weights can be on their way while that ends, and the experts' short items make the best ending.
enum Phase : uint8_t { kSharedUp, kExpertsUp, kSharedDown, kExpertsDown, kPhases };

constexpr bool is_routed(int phase) { return phase % 2 == 1; }
constexpr bool is_down(int phase) { return phase >= kSharedDown; }

// The experts' inner rows and results lie in runs by expert. Each run, like the shared MLP's rows, is cut into groups
// of at most `group_rows`, and an item is a group times a tile of weights.
struct ExpertsParams {
  ExpertRows routed;
  int group_rows = 0;
  int shared_groups = 0;      // Or 0 without a shared MLP.
  bool settled = false;       // Whether an earlier launch has waited for the routing, so that this one need not.
  int prefetched_blocks = 0;  // Of the shared MLP's weights, which go to L2 while routing leaves memory idle.
  int board_offset = 0;       // Of the Board in shared memory.
  int* claims = nullptr;      // The items handed out so far, beyond those that are dealt in turn.
  int* finished = nullptr;    // For each group, the shared MLP's first: the warps that are done with its inner rows.

  // With FP8 arithmetic, the scales of the experts' x by row, and room for the kernel to gather them by run.
  const float* row_scales = nullptr;
  float* run_scales = nullptr;

  // One that is absent has no tiles, and the first holds the ring's layout. Last, as LaunchList needs.
  MatmulParams matmuls[kPhases];
};

// What a block's scheduler tells its other warps of an item.
struct alignas(16) Ticket {
  int phase = 0;
  int tile = 0;  // Counted through the whole bank.
  int first_row = 0;
  int rows = 0;  // 0 ends the block's work.
  int group = 0;
  int first_member = 0;
  bool reads_once = false;
};

inline constexpr int kTickets = 4;

// The rows and the groups of all earlier experts.
struct alignas(8) RunStart {
  int row;
  int group;
};

// A block's shared memory behind its ring. A RunStart for each expert and one for the end follow it.
struct Board {
  Ticket tickets[kTickets];
  uint64_t posted[kTickets];  // Barriers.
  uint64_t taken[kTickets];
};

// A kernel multiplies each item at the least of its widths that holds the item's rows.
inline constexpr int kSm80GroupRows[] = {8, 16, 32, 48, 64};
inline constexpr int kNarrowGroupRows[] = {8, 32, 64};  // Two blocks of these fit an SM.
inline constexpr int kWideGroupRows[] = {32, 64, 128, 192, 256};

// At a narrow width, one block of quantized weights is too little work for a barrier of its own. A stage then holds
// several, and behind them the columns of x for each.
constexpr int narrow_stage_blocks(Packing packing, int width) {
  return code_bits(packing) == 4 ? (width <= 16 ? 4 : 2) : code_bits(packing) == 8 && width <= 32 ? 2 : 1;
}

using ExpertsKernel = MatmulKernel<ExpertsParams>;

// Each of these has a source file of its own, since they take long to compile.
ExpertsKernel sm80_experts_kernel(Packing packing);
ExpertsKernel sm90_float_experts_kernel(Packing packing, bool wide);
ExpertsKernel sm90_affine_experts_kernel(Packing packing, bool wide);
ExpertsKernel sm90_fp8_experts_kernel(bool wide);

}  // namespace stretto::cuda
