// One block finishes one row: selections, filters, the pick and the score.
//
// A group always goes to the same warp and a token to the same lane, so sums of floats have a fixed order.
#include "backend/cuda/matmul/weight_formats.cuh"
#include "backend/cuda/sampling/reduce.cuh"

namespace stretto::cuda {
namespace {

static_assert(kMaxGatheredTokens <= kRowThreads && kMaxAlternatives <= kMaxGatheredTokens);

// A warp's lanes read groups that lie kRowWarps apart; the gaps put those in different banks.
constexpr int padded(int group) { return group + group / kRowWarps; }

class RowScorer {
 public:
  // `maxima` is shared memory for the row's, which every pass reads.
  __device__ RowScorer(const ScoringTile& tile, int row, GroupMaxima* maxima)
      : reader_(tile, row),
        groups_(tile.groups),
        slices_(tile.slices),
        maxima_(maxima),
        sums_(tile.sums + row * tile.slices),
        draws_(tile.draws + row * tile.groups) {}

  __device__ const RowRequest& request() const { return reader_.request; }
  __device__ const Belief& belief() const { return belief_; }

  __device__ void fold_slices(const GroupMaxima* maxima) {
    uint64_t largest = 0;
    uint64_t candidate = 0;
#pragma unroll 4
    for (int group = threadIdx.x; group < groups_; group += kRowThreads) {
      const GroupMaxima own = maxima_[padded(group)] = maxima[group];
      largest = max(largest, rank(own.logit, 0));
      candidate = max(candidate, rank(own.candidate, 0));
    }
    belief_.largest = from_ordered(ranked_value(block_best(largest)));
    largest_candidate_ = ranked_value(block_best(candidate));
    float softmax = 0;
    for (int i = threadIdx.x; i < slices_; i += kRowThreads) {
      softmax = fmaf(Weight(sums_[i].largest, belief_.largest, 1).value, sums_[i].softmax, softmax);
    }
    log_total_ = logf(block_sum(softmax));
  }

  // The floor of the `count` largest logits.
  __device__ uint64_t select_logits(int count) const {
    const uint64_t bound = bound_by_groups(count, &GroupMaxima::logit);
    return select_floor(count, bound, [&](uint64_t floor, auto take) { for_logits(floor, take); });
  }

  // Returns the entropy.
  __device__ float form_belief(uint64_t floor) {
    belief_.floor = floor;
    float total = 0;
    float surprise = 0;
    if (request().belief_top_k > 0) {
      for_logits(floor, [&](uint64_t own) {
        const Weight weight = belief_weight(from_ordered(ranked_value(own)));
        total += weight.value;
        surprise += weight.surprise();
      });
    } else {
      for (int i = threadIdx.x; i < slices_; i += kRowThreads) {
        const Weight weight = belief_weight(sums_[i].largest);
        total += weight.value * sums_[i].belief;
        surprise += weight.value * sums_[i].surprise + weight.surprise() * sums_[i].belief;
      }
    }
    belief_.total = block_sum(total);
    return logf(belief_.total) + block_sum(surprise) / belief_.total;
  }

  // Writes the ranks of the logits from `floor` up, of which there are at most kRowThreads, in falling order.
  __device__ int list_logits(uint64_t floor, uint64_t* list) const {
    __shared__ int length;
    __syncthreads();
    if (threadIdx.x == 0) length = 0;
    __syncthreads();
    for_logits(floor, [&](uint64_t own) { list[atomicAdd(&length, 1)] = own; });
    __syncthreads();
    const bool listed = threadIdx.x < length;
    const uint64_t own = listed ? list[threadIdx.x] : 0;
    int place = 0;
    for (int i = 0; listed && i < length; ++i) place += list[i] > own;
    __syncthreads();
    if (listed) list[place] = own;
    __syncthreads();
    return length;
  }

  // Its rank, or 0 if there is no candidate.
  __device__ uint64_t best_candidate() const {
    uint64_t best = 0;
    for_candidates(request().belief_top_k > 0 ? 0 : largest_candidate_, kEveryGroup,
                   [&](int index, float value) { best = max(best, rank(ordered(value), index)); });
    return block_best(best);
  }

  // top_p needs no threshold: the draw stands if the mass above it is short of the share. If not, neither it nor
  // anything below it is in the nucleus, and the draw is taken again among the rest, with the same noise.
  __device__ int sample(float best) const {
    uint32_t floor = request().top_k > 0 ? select_candidates(request().top_k) : 0;
    const double share = request().top_p < 1 ? request().top_p * static_cast<double>(total_mass(floor, best)) : 0;
    floor = max(floor, ordered(best - request().max_gap));
    while (true) {
      const uint64_t drawn = draw(floor, best);
      if (request().top_p >= 1) return ranked_index(drawn);
      floor = ranked_value(drawn) + 1;
      const uint64_t above = mass_from(floor, best);
      if (above == 0 || static_cast<double>(above) < share) return ranked_index(drawn);
    }
  }

  __device__ Alternative describe(int index) const {
    if (index < 0) return {kNoToken, kImpossible};
    return {reader_.token_id(index), reader_.logit(index) - belief_.largest - log_total_};
  }

  __device__ float probability(int index) const {
    if (index < 0 || request().belief_sharpness == 0) return 0;
    return belief_weight(reader_.logit(index)).value / belief_.total;
  }

 private:
  struct EveryGroup {
    __device__ bool operator()(int) const { return true; }
  };
  static constexpr EveryGroup kEveryGroup{};

  __device__ Weight belief_weight(float logit) const { return {logit, belief_.largest, request().belief_sharpness}; }

  // Neighbouring groups go to different warps, because likely tokens have neighbouring ids.
  template <class Wanted, class Visit>
  __device__ void for_groups(Wanted wanted, Visit visit) const {
#pragma unroll 1
    for (int first = threadIdx.x / kWarpSize; first < groups_; first += kRowThreads) {
      const int own = first + threadIdx.x % kWarpSize * kRowWarps;
      unsigned pending = __ballot_sync(kAllLanes, own < groups_ && wanted(own));
      for (; pending != 0; pending &= pending - 1) visit(reader_.logits(first + (__ffs(pending) - 1) * kRowWarps));
    }
  }

  template <class Take>
  __device__ void for_logits(uint64_t floor, Take take) const {
    for_groups([&](int group) { return maxima_[padded(group)].logit >= ranked_value(floor); },
               [&](const LaneValues& z) {
#pragma unroll
                 for (int i = 0; i < kLaneTokens; ++i) {
                   const uint64_t own = rank(ordered(z.values[i]), z.first + i);
                   if (own >= floor && z.values[i] != kImpossible) take(own);
                 }
               });
  }

  template <class Wanted, class Take>
  __device__ void for_candidates(uint32_t floor, Wanted wanted, Take take) const {
    for_groups(
        [&](int group) {
          const GroupMaxima maxima = maxima_[padded(group)];
          return maxima.candidate >= floor && maxima.logit >= ranked_value(belief_.floor) && wanted(group);
        },
        [&](const LaneValues& z) {
          const LaneValues candidates = reader_.candidates(z);
#pragma unroll
          for (int i = 0; i < kLaneTokens; ++i) {
            const float value = candidates.values[i];
            const bool believed = rank(ordered(z.values[i]), z.first + i) >= belief_.floor;
            if (believed && value != kImpossible && ordered(value) >= floor) take(z.first + i, value);
          }
        });
  }

  // `count` tokens reach the `count`-th largest of the groups' maxima, so selection need not look below it.
  __device__ uint64_t bound_by_groups(int count, uint32_t GroupMaxima::*maximum) const {
    if (count >= groups_) return 0;
    return select_floor_of(count, groups_, [&](int group) { return maxima_[padded(group)].*maximum; }) >> 32 << 32;
  }

  // The least value that top_k keeps.
  __device__ uint32_t select_candidates(int count) const {
    const uint64_t bound = request().belief_top_k > 0 ? 0 : bound_by_groups(count, &GroupMaxima::candidate);
    return ranked_value(select_floor(count, bound, [&](uint64_t floor, auto take) {
      for_candidates(ranked_value(floor), kEveryGroup, [&](int index, float value) {
        if (const uint64_t own = rank(ordered(value), index); own >= floor) take(own);
      });
    }));
  }

  __device__ uint64_t mass_from(uint32_t floor, float best) const {
    uint64_t mass = 0;
    for_candidates(floor, kEveryGroup,
                   [&](int, float value) { mass += Weight(value, best, request().sharpness).mass(); });
    return block_mass(mass);
  }

  __device__ uint64_t total_mass(uint32_t floor, float best) const {
    if (!request().draws_widely()) return mass_from(floor, best);
    uint64_t mass = 0;
    for (int group = threadIdx.x; group < groups_; group += kRowThreads) mass += draws_[group].mass;
    return block_mass(mass);
  }

  // The rank, by value, of the candidate from `floor` up with the best noisy score. Where the groups have drawn
  // already, only those whose winner leads but lies below the floor are read again.
  __device__ uint64_t draw(uint32_t floor, float best) const {
    const bool widely = request().draws_widely();
    uint64_t own = 0;
    uint32_t own_value = 0;
    const auto consider = [&](uint64_t noisy, uint32_t value) {
      if (noisy <= own) return;
      own = noisy;
      own_value = value;
    };
    for (int group = threadIdx.x; widely && group < groups_; group += kRowThreads) {
      const GroupDraw drawn = draws_[group];
      if (drawn.candidate >= floor) consider(drawn.rank, drawn.candidate);
    }
    const uint64_t leader = block_best(own);
    for_candidates(
        floor, [&](int group) { return !widely || draws_[group].rank > leader; },
        [&](int index, float value) { consider(reader_.noisy_rank(index, value, best), ordered(value)); });
    const uint64_t winner = block_best(own);
    return block_best(own == winner && own != 0 ? rank(own_value, ranked_index(own)) : 0);
  }

  RowReader reader_;
  int groups_;
  int slices_;
  GroupMaxima* maxima_;
  const SliceSums* sums_;
  const GroupDraw* draws_;
  Belief belief_{};
  uint32_t largest_candidate_ = 0;
  float log_total_ = 0;
};

// out = the sum of shares[i] * the head's row of list[i], in that order.
__device__ void gather_embedding(const PackedMatrix& head, const uint64_t* list, const float* shares, int length,
                                 float* out) {
  constexpr int kRowsInFlight = 8;
  for (int column = threadIdx.x * 8; column < head.inputs; column += kRowThreads * 8) {
    float sums[8] = {};
    for (int first = 0; first < length; first += kRowsInFlight) {
      uint4 rows[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i)
        rows[i] = read_weights(head, ranked_index(list[min(first + i, length - 1)]), column);
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        const float share = first + i < length ? shares[first + i] : 0;
        const uint32_t pairs[] = {rows[i].x, rows[i].y, rows[i].z, rows[i].w};
#pragma unroll
        for (int j = 0; j < 8; ++j)
          sums[j] = fmaf(share, j % 2 == 0 ? low_bf16(pairs[j / 2]) : high_bf16(pairs[j / 2]), sums[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      if (column + j < head.inputs) out[column + j] = sums[j];
    }
  }
}

__global__ void __launch_bounds__(kRowThreads, 2) finish_kernel(ScoringTile tile, PackedMatrix head) {
  extern __shared__ GroupMaxima maxima[];
  __shared__ uint64_t list[kMaxGatheredTokens];
  __shared__ float shares[kMaxGatheredTokens];
  release_next_kernel();
  const int row = blockIdx.x;
  RowScorer scorer(tile, row, maxima);
  const RowRequest& request = scorer.request();
  Score& score = tile.scores[row];
  await_inputs();
  scorer.fold_slices(tile.maxima + row * tile.groups);

  const int listed =
      request.alternatives > 0 ? scorer.list_logits(scorer.select_logits(request.alternatives), list) : 0;
  if (threadIdx.x < kMaxAlternatives) {
    score.alternatives[threadIdx.x] =
        threadIdx.x < listed ? scorer.describe(ranked_index(list[threadIdx.x])) : Alternative{};
  }

  float entropy = 0;
  if (request.belief_sharpness > 0) {
    entropy = scorer.form_belief(request.belief_top_k > 0 ? scorer.select_logits(request.belief_top_k) : 0);
  }
  const uint64_t best_rank = scorer.best_candidate();
  const int best = ranked_index(best_rank);  // -1 without candidates.
  const float best_value = from_ordered(ranked_value(best_rank));
  const int pick = request.sharpness > 0 && isfinite(best_value) ? scorer.sample(best_value) : best;
  if (threadIdx.x == 0) {
    const Alternative picked = scorer.describe(pick);
    const Alternative leading = scorer.describe(best);
    score.token = picked.token;
    score.logprob = picked.logprob;
    score.best = leading.token;
    score.best_logprob = leading.logprob;
    score.probability = scorer.probability(pick);
    score.best_probability = scorer.probability(best);
    score.entropy = entropy;
    tile.beliefs[row] = scorer.belief();
  }

  if (request.soft_embedding == nullptr || request.embeds_by_matmul()) return;
  const int length = scorer.list_logits(scorer.belief().floor, list);
  if (threadIdx.x < length) {
    const int index = ranked_index(list[threadIdx.x]);
    shares[threadIdx.x] = scorer.probability(index) * row_scale(head, index);
  }
  __syncthreads();
  gather_embedding(head, list, shares, length, request.soft_embedding);
}

}  // namespace

void finish_rows(Queue& queue, const ScoringTile& tile, const PackedMatrix& head) {
  queue.launch("finish_rows", finish_kernel, tile.rows, kRowThreads, padded(tile.groups) * sizeof(GroupMaxima), tile,
               head);
}

}  // namespace stretto::cuda
