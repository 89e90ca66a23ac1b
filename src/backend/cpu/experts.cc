#include "backend/cpu/experts.h"

#include <algorithm>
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
    for (Rows* rows : {&round.x, &round.out}) {
      *rows = rows->slice(first, std::min(kMaxRoundRows, op.x.count - first));
    }
    round.choices += first * op.top_k;
    run_round(round);
  }
}

void ExpertMixer::sort_by_expert(const Experts& op, int experts) {
  const std::span<ExpertChoice> choices(op.choices, op.x.count * op.top_k);
  first_places_.assign(experts + 1, 0);
  for (const ExpertChoice& choice : choices) ++first_places_[choice.expert];
  std::partial_sum(first_places_.begin(), first_places_.end(), first_places_.begin());
  sorted_rows_.resize(choices.size());
  for (int i = static_cast<int>(choices.size()) - 1; i >= 0; --i) {
    choices[i].place = --first_places_[choices[i].expert];
    sorted_rows_[choices[i].place] = i / op.top_k;
  }
}

void ExpertMixer::run_round(const Experts& op) {
  const std::span<const PackedExperts::Expert> experts = static_cast<const PackedExperts&>(*op.bank).experts();
  const int rows = op.x.count;
  const int places = rows * op.top_k;
  sort_by_expert(op, static_cast<int>(experts.size()));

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
      const ExpertChoice& choice = op.choices[row * op.top_k + rank];
      const float* so_far = rank > 0 || op.accumulate ? out : nullptr;
      machine_.kernels.combine(row_of(results, choice.place), choice.weight, so_far, 1, op.out.width, out);
    }
  });
}

}  // namespace stretto::cpu
