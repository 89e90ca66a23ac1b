// The passes over all logits, in which each warp works alone.
#include <algorithm>

#include "backend/cuda/sampling/shares.cuh"

namespace stretto::cuda {
namespace {

constexpr int kThreads = kSliceWarps * kWarpSize;

__global__ void __launch_bounds__(kThreads) summarize_kernel(ScoringTile tile) {
  release_next_kernel();
  const int row = blockIdx.y;
  const int slice = slice_of_warp();
  const int lane = threadIdx.x % kWarpSize;
  const RowReader reader(tile, row);
  await_inputs();
  if (slice >= tile.slices) return;

  const int first_group = slice * kSliceGroups;
  float4 fetched[kSliceGroups];
#pragma unroll
  for (int i = 0; i < kSliceGroups; ++i) fetched[i] = reader.fetch(first_group + i);
  LaneValues z[kSliceGroups];
  GroupMaxima own{};  // Lane i keeps group i's.
#pragma unroll
  for (int i = 0; i < kSliceGroups; ++i) {
    z[i] = reader.logits(first_group + i, fetched[i]);
    const uint32_t logit = __reduce_max_sync(kAllLanes, ordered(z[i].largest()));
    if (lane == i) own = {logit, logit};
  }
  if (reader.request.constrained()) {
#pragma unroll
    for (int i = 0; i < kSliceGroups; ++i) {
      const uint32_t candidate = __reduce_max_sync(kAllLanes, ordered(reader.candidates(z[i]).largest()));
      if (lane == i) own.candidate = candidate;
    }
  }
  if (lane < kSliceGroups && first_group + lane < tile.groups)
    tile.maxima[row * tile.groups + first_group + lane] = own;

  SliceSums sums{from_ordered(__reduce_max_sync(kAllLanes, own.logit)), 0, 0, 0};
#pragma unroll
  for (const LaneValues& group : z) {
#pragma unroll
    for (const float value : group.values) sums.softmax += Weight(value, sums.largest, 1).value;
  }
  sums.softmax = warp_sum(sums.softmax);
  if (reader.request.belief_sharpness > 0 && reader.request.belief_top_k == 0) {
#pragma unroll
    for (const LaneValues& group : z) {
#pragma unroll
      for (const float value : group.values) {
        const Weight weight(value, sums.largest, reader.request.belief_sharpness);
        sums.belief += weight.value;
        sums.surprise = fmaf(weight.value, weight.log2, sums.surprise);
      }
    }
    sums.belief = warp_sum(sums.belief);
    sums.surprise = -std::numbers::ln2_v<float> * warp_sum(sums.surprise);
  }
  const uint32_t candidate = __reduce_max_sync(kAllLanes, own.candidate);
  if (lane != 0) return;
  tile.sums[row * tile.slices + slice] = sums;
  tile.slice_candidates[row * tile.slices + slice] = candidate;
}

// No less than `gumbel`, and far cheaper: -ln(u) is at least 1 - u.
__device__ float gumbel_bound(uint64_t key, Token token) {
  constexpr float kSlack = 0.001F;  // For the fast logarithm.
  const float complement = (static_cast<float>(static_cast<uint32_t>(~mix(key + token) >> 41)) + 0.5F) * 0x1p-23F;
  return kSlack - __logf(complement);
}

// Whether any of the warp's candidates may reach the noisy score `leader`.
__device__ bool may_reach(const RowReader& reader, int tokens, const LaneValues& candidates, float best, float leader) {
  const RowRequest& request = reader.request;
  float reach = kImpossible;
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    const float noise = gumbel_bound(request.key, reader.token_id(min(candidates.first + i, tokens - 1)));
    reach = fmaxf(reach, fmaf(candidates.values[i] - best, request.sharpness, request.noise_weight * noise));
  }
  return __any_sync(kAllLanes, reach >= leader);
}

__device__ GroupDraw draw_group(const RowReader& reader, int tokens, const LaneValues& candidates, float best) {
  uint64_t own = 0;
  float winner = kImpossible;
  uint64_t mass = 0;
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    const float value = candidates.values[i];
    const uint64_t noisy = reader.noisy_rank(min(candidates.first + i, tokens - 1), value, best);
    if (value != kImpossible && noisy > own) {
      own = noisy;
      winner = value;
    }
    if (reader.request.top_p < 1) mass += Weight(value, best, reader.request.sharpness).mass();
  }
  const uint64_t top = warp_best(own);
  return {top, reader.request.top_p < 1 ? warp_mass(mass) : 0,
          __reduce_max_sync(kAllLanes, own == top ? ordered(winner) : 0)};
}

__device__ float find_largest_logit(const ScoringTile& tile, int row) {
  float largest = kImpossible;
#pragma unroll 8
  for (int i = threadIdx.x % kWarpSize; i < tile.slices; i += kWarpSize)
    largest = fmaxf(largest, tile.sums[row * tile.slices + i].largest);
  return warp_max(largest);
}

// The best candidate passes every filter, so a group that no noise can lift above it is never read, unless
// for its shares. Those cost little here, where the noise leaves memory idle.
__global__ void __launch_bounds__(kThreads) draw_kernel(ScoringTile tile, BeliefMatmul matmul, int warp_groups) {
  release_next_kernel();
  const int row = blockIdx.y;
  const int first_group = (blockIdx.x * kSliceWarps + threadIdx.x / kWarpSize) * warp_groups;
  const int lane = threadIdx.x % kWarpSize;
  const RowReader reader(tile, row);
  const RowRequest& request = reader.request;
  await_inputs();
  if (first_group >= tile.groups || !request.draws_widely()) return;

  const bool owns_group = lane < warp_groups && first_group + lane < tile.groups;
  const int own_index = row * tile.groups + first_group + lane;
  const float own_largest = owns_group ? from_ordered(tile.maxima[own_index].candidate) : kImpossible;
  uint32_t largest = 0;
#pragma unroll 8
  for (int i = lane; i < tile.slices; i += kWarpSize)
    largest = max(largest, tile.slice_candidates[row * tile.slices + i]);
  const float best = from_ordered(__reduce_max_sync(kAllLanes, largest));
  const float reach =
      fmaxf(fabsf(request.noise_weight) * (kMaxGumbel - kMinGumbel), request.top_p < 1 ? kMasslessGap : 0);

  // Where no filter can remove a winner, a group must also beat the warp's earlier ones.
  const bool winners_stand = request.top_p >= 1 && isinf(request.max_gap) && request.noise_weight >= 0;
  uint64_t leader = 0;
  GroupDraw own{};
  const unsigned contenders = __ballot_sync(kAllLanes, (best - own_largest) * request.sharpness <= reach);
  const bool shares = request.shares_while_drawing();
  const float largest_logit = shares ? find_largest_logit(tile, row) : 0;
  unsigned pending = shares ? __ballot_sync(kAllLanes, owns_group) : contenders;
  const auto fetch_first = [&](unsigned groups) {
    return groups == 0 ? float4{} : reader.fetch(first_group + __ffs(groups) - 1);
  };
  float4 next = fetch_first(pending);
  float4 after_next = fetch_first(pending & (pending - 1));
  while (pending != 0) {
    const int i = __ffs(pending) - 1;
    const LaneValues z = reader.logits(first_group + i, next);
    pending &= pending - 1;
    next = after_next;
    after_next = fetch_first(pending & (pending - 1));
    if (shares) store_shares(matmul, request, z, largest_logit);
    if ((contenders >> i & 1) == 0) continue;
    const LaneValues candidates = reader.candidates(z);
    if (leader != 0 && !may_reach(reader, tile.tokens, candidates, best, from_ordered(ranked_value(leader)))) continue;
    const GroupDraw draw = draw_group(reader, tile.tokens, candidates, best);
    if (winners_stand) leader = max(leader, draw.rank);
    if (lane == i) own = draw;
  }
  if (owns_group) tile.draws[own_index] = own;
}

}  // namespace

void summarize_slices(Queue& queue, const ScoringTile& tile) {
  queue.launch("summarize_slices", summarize_kernel, dim3(ceil_div(tile.slices, kSliceWarps), tile.rows), kThreads, 0,
               tile);
}

void draw_groups(Queue& queue, const ScoringTile& tile, const BeliefMatmul& matmul) {
  constexpr int kBusyWarps = 32;  // For each SM.
  const int warp_groups = std::clamp(tile.rows * tile.groups / (kBusyWarps * queue.device().sm_count), 1, kWarpSize);
  const dim3 grid(ceil_div(tile.groups, kSliceWarps * warp_groups), tile.rows);
  queue.launch("draw_groups", draw_kernel, grid, kThreads, 0, tile, matmul, warp_groups);
}

}  // namespace stretto::cuda
