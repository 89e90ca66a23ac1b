#include "backend/cpu/drafting.h"

#include <algorithm>
#include <cmath>

#include "backend/cpu/sampling.h"

namespace stretto::cpu {

void convolve_block(Machine& machine, const BlockConvolution& op) {
  const int taps = op.base.count;
  const int groups = op.dynamic.width / taps;
  const int group_size = op.x.width / groups;
  machine.pool.run(op.x.count, int64_t{op.x.count} * op.x.width * taps, [&](int row, int) {
    float* out = row_of(op.out, row);
    if (!op.accumulate) std::fill_n(out, op.out.width, 0.0F);
    for (int tap = 0; tap < taps && tap <= op.slots.data[row]; ++tap) {
      const float* x = row_of(op.x, row - tap);
      const float* base = row_of(op.base, tap);
      for (int group = 0; group < groups; ++group) {
        const float dynamic = row_of(op.dynamic, row)[tap * groups + group];
        for (int i = group * group_size; i < (group + 1) * group_size; ++i) out[i] += (base[i] + dynamic) * x[i];
      }
    }
  });
}

void limit_logits(Machine& machine, const LimitLogits& op) {
  const int size = op.logits.width;
  machine.pool.run(op.logits.count, int64_t{op.logits.count} * size, [&](int row, int) {
    float* z = row_of(op.logits, row);
    if (op.soft_cap > 0) machine.kernels.soft_cap(z, size, op.soft_cap);
    LargestLogits largest;
    largest.reset(op.top_k);
    largest.offer(machine.kernels, z, size, 0, nullptr);
    const std::span<const RankedLogit> kept = largest.sorted();
    if (kept.empty()) return;
    std::replace_if(
        z, z + size, [floor = kept.back().z](float logit) { return logit < floor; }, -INFINITY);
  });
}

void pick_drafts(Machine& machine, const PickDrafts& op, std::span<Score> scores) {
  const Kernels& kernels = machine.kernels;
  machine.pool.run(op.logits.count, int64_t{op.logits.count} * op.logits.width, [&](int row, int) {
    const DraftPick& request = op.picks.data[row];
    const Logits logits{row_of(op.logits, row), op.logits.width, op.token_ids.data};
    const Pick pick =
        Sampler().pick(kernels, logits,
                       {.temperature = request.temperature, .key = request.key, .noise_weight = request.noise_weight});
    Score& score = scores[request.score] = {};
    if (pick.best < 0) return;

    const float largest = logits.z[pick.best];
    const double normalizer = largest + std::log(Softmax(kernels, logits, largest, 1, nullptr).sum);
    const auto logprob = [normalizer](float z) { return static_cast<float>(z - normalizer); };
    score = {logits.token(pick.drawn), logprob(logits.z[pick.drawn]), logits.token(pick.best), logprob(largest)};
    if (op.confidence) score.probability = 1 / (1 + std::exp(-(*row_of(op.confidence, row) + op.confidence_bias)));

    LargestLogits ranked;
    ranked.reset(request.alternatives);
    ranked.offer(kernels, logits.z, logits.size, 0, logits.tokens);
    Alternative* alternative = score.alternatives;
    for (const RankedLogit& logit : ranked.sorted()) *alternative++ = {logit.token, logprob(logit.z)};
  });
}

}  // namespace stretto::cpu
