// Logits for a shortlist, from only the head's rows that are on it.
#include "backend/cuda/matmul/weight_formats.cuh"
#include "backend/cuda/sampling/reduce.cuh"
#include "base/error.h"

namespace stretto::cuda {
namespace {

constexpr int kClearedPerBlock = 16 * kRowThreads;
constexpr int kMatmulWarps = 8;

// The first block of a row lists its best clusters, in any order, while the others make every token impossible.
__global__ void __launch_bounds__(kRowThreads) choose_kernel(ScoringTile tile, Shortlist shortlist, int* chosen) {
  __shared__ int length;
  begin_kernel();
  const int row = blockIdx.y;
  if (blockIdx.x > 0) {
    float* logits = tile.logits + static_cast<int64_t>(row) * tile.groups * kGroupTokens;
    const int end = min(tile.tokens, static_cast<int>(blockIdx.x) * kClearedPerBlock);
    for (int i = (blockIdx.x - 1) * kClearedPerBlock + threadIdx.x; i < end; i += kRowThreads) logits[i] = kImpossible;
    return;
  }
  if (threadIdx.x == 0) length = 0;
  const auto value = [&](int cluster) { return ordered(row_of<float>(shortlist.cluster_scores, row)[cluster]); };
  const uint64_t floor = select_floor_of(shortlist.top_clusters, shortlist.cluster_scores.width, value);
  for (int cluster = threadIdx.x; cluster < shortlist.cluster_scores.width; cluster += kRowThreads) {
    if (rank(value(cluster), cluster) >= floor) chosen[row * shortlist.top_clusters + atomicAdd(&length, 1)] = cluster;
  }
}

// A warp for each token on the list.
__global__ void __launch_bounds__(kMatmulWarps* kWarpSize)
    matmul_kernel(ScoringTile tile, Shortlist shortlist, const int* chosen, Rows hidden, PackedMatrix head) {
  begin_kernel();
  const int row = blockIdx.y;
  const int place = blockIdx.x * kMatmulWarps + threadIdx.x / kWarpSize;
  const int members = tile.tokens / shortlist.cluster_scores.width;
  if (place >= shortlist.top_clusters * members) return;
  const int cluster = chosen[row * shortlist.top_clusters + place / members];
  const int index = shortlist.members.data[cluster * members + place % members];
  float sum = 0;
  for (int column = threadIdx.x % kWarpSize * 8; column < head.inputs; column += kWarpSize * 8) {
    const uint4 weights = read_weights(head, index, column);
    const uint32_t pairs[] = {weights.x, weights.y, weights.z, weights.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float x = column + i < head.inputs ? low_bf16(row_of<uint16_t>(hidden, row)[column + i]) : 0;
      sum = fmaf(x, i % 2 == 0 ? low_bf16(pairs[i / 2]) : high_bf16(pairs[i / 2]), sum);
    }
  }
  sum = warp_sum(sum) * row_scale(head, index);
  if (threadIdx.x % kWarpSize == 0) tile.logits[static_cast<int64_t>(row) * tile.groups * kGroupTokens + index] = sum;
}

}  // namespace

void shortlist_logits(Queue& queue, const ScoringTile& tile, Rows hidden, const PackedMatrix& head,
                      const Shortlist& shortlist) {
  const int clusters = shortlist.cluster_scores.width;
  STRETTO_CHECK(shortlist.top_clusters > 0 && shortlist.top_clusters <= clusters && clusters <= tile.tokens);
  Workspace workspace(queue);
  int* chosen = workspace.take<int>(tile.rows * shortlist.top_clusters);
  queue.launch("choose_clusters", choose_kernel, dim3(1 + ceil_div(tile.tokens, kClearedPerBlock), tile.rows),
               kRowThreads, 0, tile, shortlist, chosen);
  const int listed = shortlist.top_clusters * (tile.tokens / clusters);
  queue.launch("shortlist_matmul", matmul_kernel, dim3(ceil_div(listed, kMatmulWarps), tile.rows),
               kMatmulWarps * kWarpSize, 0, tile, shortlist, chosen, hidden, head);
}

}  // namespace stretto::cuda
