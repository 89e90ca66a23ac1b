#include <algorithm>
#include <array>
#include <utility>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/tile.cuh"
#include "backend/cuda/ops/norm.h"
#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr int kFoldThreads = 128;

// A thread for every four dimensions of a split query, with the KV heads side by side.
template <int kChunksInFlight, int kResidentBlocks>  // 0 blocks sets no bound.
__global__ void __launch_bounds__(kFoldThreads, kResidentBlocks) fold_kernel(AttentionWork work) {
  release_next_kernel();
  const SplitQuery split = work.splits[blockIdx.x];
  const int column = 4 * (blockIdx.y * kFoldThreads + threadIdx.x);
  const int kv_head = column / work.padded_size;
  const int position = column % work.padded_size;
  const int dimension = dimension_at(position);
  if (split.partials == 0 || kv_head >= work.kv_heads || dimension >= work.head_size) return;
  const float* partial = work.partial(split.first_partial, kv_head);
  const int64_t stride = work.kv_heads * partial_floats(work.padded_size);
  auto* result = reinterpret_cast<uint2*>(work.result(split.query, kv_head) + dimension);

  await_inputs();
  SoftmaxState folded;
  float4 sums = {};
  for (int first = 0; first < split.partials; first += kChunksInFlight) {
    SoftmaxState chunks[kChunksInFlight];
    float4 chunk_sums[kChunksInFlight] = {};
#pragma unroll
    for (int i = 0; i < kChunksInFlight; ++i, partial += stride) {
      if (first + i >= split.partials) continue;
      chunks[i] = *reinterpret_cast<const SoftmaxState*>(partial + work.padded_size);
      chunk_sums[i] = *reinterpret_cast<const float4*>(partial + position);
    }
#pragma unroll
    for (int i = 0; i < kChunksInFlight; ++i) sums = Fold(folded, chunks[i])(sums, chunk_sums[i]);
  }
  *result = normalize(sums, folded);
}

}  // namespace

void attention(Queue& queue, const Attention& op) {
  const AttentionPlan& plan = *op.plan;
  if (plan.row_count == 0 || !(op.q || op.k)) return;
  STRETTO_CHECK(
      std::ranges::all_of(std::array{op.q, op.k, op.v, op.q_norm, op.k_norm, op.rotation.angles}, holds_aligned_quads));
  if (!op.q) return prepare_heads(queue, op, nullptr);
  STRETTO_CHECK(plan.item_count > 0 && op.out.element == Element::kBf16);
  STRETTO_CHECK(reinterpret_cast<uintptr_t>(op.out.data) % 16 == 0 && op.out.stride % 8 == 0);

  const auto [heads, kv_heads, head_size] = plan.shape;
  const AttentionTiling& tiling = kAttentionTilings[plan.tiling];
  const int size = tiling.size;
  const size_t query_values = static_cast<size_t>(plan.row_count) * heads * size;
  Workspace workspace(queue);
  auto* queries = workspace.take<uint16_t>(query_values);
  auto* partials =
      plan.fused ? reinterpret_cast<float*>(queue.counters())
                 : workspace.take<float>(static_cast<size_t>(plan.partial_count) * kv_heads * partial_floats(size));
  const AttentionWork work{.heads = heads,
                           .kv_heads = kv_heads,
                           .head_size = head_size,
                           .padded_size = size,
                           .query_count = plan.row_count * (heads / kv_heads),
                           .cluster_blocks = plan.cluster_blocks,
                           .layer_offset = op.layer_offset,
                           .rows = plan.rows,
                           .pages = plan.pages,
                           .items = plan.items,
                           .splits = plan.splits,
                           .queries = queries,
                           .partials = partials,
                           .folded = tiling.folds_in_memory() ? workspace.take<float>(query_values) : nullptr,
                           .out = op.out,
                           .slots = plan.slots,
                           .op = op};
  if (!plan.fused) prepare_heads(queue, op, queries);
  tiling.kernel == AttentionKernel::kSm80 ? attend_sm80(queue, plan, work) : attend_sm90(queue, plan, work);
  if (plan.split_count > 0) {
    const dim3 grid(plan.split_count, ceil_div(kv_heads * size / 4, kFoldThreads));
    // The next matmul cannot start to load its weights until every block has started and left it registers. So where
    // blocks are many, each must be small.
    const bool many = std::cmp_greater(grid.x * grid.y, queue.device().sm_count);
    queue.launch("fold_chunks", many ? fold_kernel<4, 12> : fold_kernel<16, 0>, grid, kFoldThreads, 0, work);
  }
}

}  // namespace stretto::cuda
