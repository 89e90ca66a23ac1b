// Rows are copied into runs by expert, each matmul is one launch over all runs, and each row then sums its own
// results. A row's place within a run varies from pass to pass, which row invariance makes harmless.
#include "backend/cuda/matmul/experts.h"

#include <algorithm>
#include <vector>

#include "backend/cuda/matmul/matmul.h"
#include "backend/cuda/matmul/repack.h"
#include "backend/cuda/runtime/ptx.cuh"
#include "backend/routing.h"
#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

struct DeviceExperts final : ExpertBank {
  size_t bytes() const override { return gate_up.bytes + down.bytes; }

  int count = 0;
  PackedWeights gate_up;
  PackedWeights down;
};

struct Routing {
  ExpertChoice* choices;  // [rows, top_k]. Dispatch turns a place within an expert's run into one among all runs.
  int experts;
  int* loads;  // The rows that each expert has.
  RowGroup* groups;
  int* group_count;
  int group_rows;
};

__device__ int warp_index() { return blockIdx.x * kWarps + threadIdx.x / kWarpSize; }

__device__ int warp_inclusive_sum(int value) {
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, step);
    if (threadIdx.x % kWarpSize >= step) value += below;
  }
  return value;
}

// Cuts each expert's run into groups. One warp does it.
__device__ void list_groups(const Routing& routing, int experts) {
  int rows_before = 0;
  int groups_before = 0;
  for (int first = 0; first < experts; first += kWarpSize) {
    const int expert = first + threadIdx.x % kWarpSize;
    const int rows = expert < experts ? routing.loads[expert] : 0;
    const int groups = ceil_div(rows, routing.group_rows);
    const int rows_end = rows_before + warp_inclusive_sum(rows);
    const int groups_end = groups_before + warp_inclusive_sum(groups);
    for (int i = 0; i < groups; ++i) {
      const int left = rows - i * routing.group_rows;
      routing.groups[groups_end - groups + i] = {expert, rows_end - left, min(left, routing.group_rows)};
    }
    rows_before = __shfl_sync(kAllLanes, rows_end, kWarpSize - 1);
    groups_before = __shfl_sync(kAllLanes, groups_end, kWarpSize - 1);
  }
  if (threadIdx.x % kWarpSize == 0) *routing.group_count = groups_before;
}

// A warp for each choice, and one more for the groups.
__global__ void dispatch_kernel(Experts op, Routing routing, Rows runs) {
  begin_kernel();
  const int index = warp_index() - 1;
  if (index < 0) return list_groups(routing, routing.experts);
  if (index >= runs.count) return;
  const int lane = threadIdx.x % kWarpSize;
  const ExpertChoice choice = routing.choices[index];
  int before = 0;
#pragma unroll 4
  for (int expert = lane; expert < choice.expert; expert += kWarpSize) before += routing.loads[expert];
  const int place = choice.place + __reduce_add_sync(kAllLanes, before);
  __syncwarp();
  if (lane == 0) routing.choices[index].place = place;

  constexpr int kBatch = 6;
  const auto* from = reinterpret_cast<const uint4*>(row_of<uint16_t>(op.x, index / op.top_k));
  auto* to = reinterpret_cast<uint4*>(row_of<uint16_t>(runs, place));
  const int chunks = ceil_div(runs.width, 8);
  for (int first = lane; first < chunks; first += kBatch * kWarpSize) {
    uint4 held[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) held[i] = from[min(first + i * kWarpSize, chunks - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarpSize < chunks) to[first + i * kWarpSize] = held[i];
    }
  }
}

// A thread for each four outputs; `results` is padded to allow that.
__global__ void sum_kernel(Experts op, Routing routing, Rows results) {
  begin_kernel();
  const int row = blockIdx.x;
  if (row == 0 && blockIdx.y == 0) {
    for (int expert = threadIdx.x; expert < routing.experts; expert += kThreads) routing.loads[expert] = 0;
  }
  const int column = 4 * (blockIdx.y * kThreads + threadIdx.x);
  if (column >= op.out.width) return;
  float sums[4] = {};
#pragma unroll 8
  for (int k = 0; k < op.top_k; ++k) {
    const ExpertChoice& choice = routing.choices[row * op.top_k + k];
    const float4 result = *reinterpret_cast<const float4*>(row_of<float>(results, choice.place) + column);
    const float values[] = {result.x, result.y, result.z, result.w};
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(choice.weight, values[i], sums[i]);
  }
  const int columns = op.out.width - column;
  for (int i = 0; i < 4; ++i) {
    if (op.accumulate && i < columns) sums[i] += load_element(op.out, row, column + i);
  }
  for (int i = 0; i < 4; ++i) {
    if (i < columns) store_element(op.out, row, column + i, sums[i]);
  }
}

PackedWeights repack_all(Queue& queue, std::span<const ExpertSource> experts, MatrixSource ExpertSource::*matrix) {
  std::vector<const MatrixSource*> sources;
  for (const ExpertSource& expert : experts) sources.push_back(&(expert.*matrix));
  return repack(queue, sources);
}

}  // namespace

std::unique_ptr<ExpertBank> load_experts(Queue& queue, std::span<const ExpertSource> experts) {
  auto bank = std::make_unique<DeviceExperts>();
  bank->count = static_cast<int>(experts.size());
  bank->gate_up = repack_all(queue, experts, &ExpertSource::gate_up);
  bank->down = repack_all(queue, experts, &ExpertSource::down);
  return bank;
}

void experts(Queue& queue, const Experts& op) {
  if (op.x.count == 0) return;
  const auto& bank = static_cast<const DeviceExperts&>(*op.bank);
  const int experts = bank.count;
  STRETTO_CHECK(is_aligned_operand(op.x) && op.top_k > 0 && op.top_k <= experts);
  const int choices = op.x.count * op.top_k;
  const int max_rows = group_rows(queue.device(), bank.gate_up.matrix, bank.down.matrix, choices / experts);
  const int max_groups = std::min(choices, experts + choices / max_rows);

  Workspace workspace(queue);
  const Routing routing{.choices = op.choices,
                        .experts = experts,
                        .loads = queue.expert_loads(),
                        .groups = workspace.take<RowGroup>(max_groups),
                        .group_count = workspace.take<int>(1),
                        .group_rows = max_rows};
  RowGroups groups{routing.groups, routing.group_count, max_groups, max_rows};
  const Rows runs = workspace.take_rows(choices, op.x.width, Element::kBf16);
  const Rows inner = workspace.take_rows(choices, bank.gate_up.matrix.outputs, Element::kBf16);
  const Rows results = workspace.take_rows(choices, op.out.width, Element::kF32);

  queue.launch("experts dispatch", dispatch_kernel, ceil_div(choices + 1, kWarps), kThreads, 0, op, routing, runs);
  grouped_matmul(queue, runs, bank.gate_up.matrix, groups, inner);
  groups.settled = true;
  grouped_matmul(queue, inner, bank.down.matrix, groups, results);
  queue.launch("experts sum", sum_kernel, dim3(op.x.count, ceil_div(op.out.width, 4 * kThreads)), kThreads, 0, op,
               routing, results);
}

}  // namespace stretto::cuda
