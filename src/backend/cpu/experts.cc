#include "backend/cpu/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace stretto::cpu {
namespace {

constexpr int kMaxRoundRows = 512;  // Bounds the working memory.

}  // namespace

PackedExperts::PackedExperts(std::span<const ExpertSource> sources, Machine& machine, Arena& arena) {
  STRETTO_CHECK(!sources.empty());
  experts_.reserve(sources.size());
  for (const ExpertSource& source : sources) {
    experts_.push_back({{source.gate_up, machine, arena}, {source.down, machine, arena}});
  }
}

size_t PackedExperts::bytes() const {
  size_t total = 0;
  for (const Expert& expert : experts_) total += expert.gate_up.bytes() + expert.down.bytes();
  return total;
}

void ExpertMixer::run(const Experts& op) {
  for (int first = 0; first < op.x.count; first += kMaxRoundRows) {
    Experts round = op;
    for (Rows* rows : {&round.x, &round.router_logits, &round.out}) {
      *rows = rows->slice(first, std::min(kMaxRoundRows, op.x.count - first));
    }
    run_round(round);
  }
}

void ExpertMixer::route(const Experts& op, int row, int thread) {
  const Kernels& kernels = machine_.kernels;
  const int experts = op.router_logits.width;
  const float* logits = row_of(op.router_logits, row);
  auto* left = machine_.thread_scratch[thread].reserve<float>(experts);
  std::copy_n(logits, experts, left);

  const std::span<Choice> choices(&choices_[row * op.top_k], op.top_k);
  for (Choice& choice : choices) {
    // A row of NaN finds nothing, and goes to expert 0.
    choice.expert = kernels.find_at_least(left, 0, experts, kernels.largest(left, experts)) % experts;
    left[choice.expert] = -INFINITY;
  }
  const float largest = logits[choices.front().expert];
  float total = 0;
  for (Choice& choice : choices) total += choice.weight = std::exp(logits[choice.expert] - largest);
  if (!op.renormalize) total = kernels.exponentiate(logits, experts, largest, 1, nullptr).sum;
  for (Choice& choice : choices) {
    choice.weight *= (op.expert_scale ? row_of(op.expert_scale, 0)[choice.expert] : 1) / total;
  }
}

void ExpertMixer::sort_by_expert(const Experts& op) {
  first_places_.assign(op.router_logits.width + 1, 0);
  for (const Choice& choice : choices_) ++first_places_[choice.expert];
  std::partial_sum(first_places_.begin(), first_places_.end(), first_places_.begin());
  sorted_rows_.resize(choices_.size());
  for (int i = static_cast<int>(choices_.size()) - 1; i >= 0; --i) {
    choices_[i].place = --first_places_[choices_[i].expert];
    sorted_rows_[choices_[i].place] = i / op.top_k;
  }
}

void ExpertMixer::run_round(const Experts& op) {
  const std::span<const PackedExperts::Expert> experts = static_cast<const PackedExperts&>(*op.bank).experts();
  STRETTO_CHECK(op.router_logits.width == std::ssize(experts) && op.top_k > 0 && op.top_k <= std::ssize(experts));
  const int rows = op.x.count;
  const int places = rows * op.top_k;
  choices_.resize(places);
  machine_.pool.run(rows, int64_t{places} * op.router_logits.width,
                    [&](int row, int thread) { route(op, row, thread); });
  sort_by_expert(op);

  const int inner_width = experts.front().gate_up.outputs();
  const int stride = inner_width + op.out.width;
  auto* memory = results_.reserve<std::byte>(sizeof(float) * places * stride);
  const Rows both{memory, places, stride, stride};
  const Rows inner = both.columns(0, inner_width);
  const Rows results = both.columns(inner_width, op.out.width);
  const auto run_chosen = [&](const auto& matmul_of) {
    batch_.clear();
    for (size_t i = 0; i < experts.size(); ++i) {
      const int count = first_places_[i + 1] - first_places_[i];
      if (count > 0) batch_.push_back(matmul_of(experts[i], first_places_[i], count));
    }
    matmuls_.run(batch_);
  };
  run_chosen([&](const PackedExperts::Expert& expert, int first, int count) {
    return MatmulTask{{op.x, &expert.gate_up, inner.slice(first, count)}, &sorted_rows_[first]};
  });
  run_chosen([&](const PackedExperts::Expert& expert, int first, int count) {
    return MatmulTask{{inner.slice(first, count), &expert.down, results.slice(first, count)}};
  });

  machine_.pool.run(rows, int64_t{places} * op.out.width, [&](int row, int) {
    float* out = row_of(op.out, row);
    for (int rank = 0; rank < op.top_k; ++rank) {
      const Choice& choice = choices_[row * op.top_k + rank];
      const float* so_far = rank > 0 || op.accumulate ? out : nullptr;
      machine_.kernels.combine(row_of(results, choice.place), choice.weight, so_far, 1, op.out.width, out);
    }
  });
}

}  // namespace stretto::cpu
