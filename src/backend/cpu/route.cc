#include "backend/cpu/route.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "base/error.h"
#include "base/rounding.h"

namespace stretto::cpu {
namespace {

// Returns the index of the largest value, and strikes that out. Values that are all NaN give index 0.
int take_largest(const Kernels& kernels, float* values, int count) {
  const int index = kernels.find_at_least(values, 0, count, kernels.largest(values, count)) % count;
  values[index] = -INFINITY;
  return index;
}

void route_by_softmax(Machine& machine, const Route& op, int row, int thread) {
  const Kernels& kernels = machine.kernels;
  const int experts = op.logits.width;
  const float* logits = row_of(op.logits, row);
  auto* left = machine.thread_scratch[thread].reserve<float>(experts);
  std::copy_n(logits, experts, left);

  const std::span<ExpertChoice> choices(op.choices + row * op.top_k, op.top_k);
  for (ExpertChoice& choice : choices) choice.expert = take_largest(kernels, left, experts);
  const float largest = logits[choices.front().expert];
  float total = 0;
  for (ExpertChoice& choice : choices) total += choice.weight = std::exp(logits[choice.expert] - largest);
  if (!op.renormalize) total = kernels.exponentiate(logits, experts, largest, 1, nullptr).sum;
  for (ExpertChoice& choice : choices) {
    choice.weight *= (op.expert_scale ? row_of(op.expert_scale, 0)[choice.expert] : 1) / total;
  }
}

float sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }

float sum_of_best_two(std::span<const float> values) {
  float best = -INFINITY;
  float second = -INFINITY;
  for (const float value : values) {
    second = std::max(second, std::min(best, value));
    best = std::max(best, value);
  }
  return best + second;
}

// Routes the rows that share their candidates: a block, or else a single row. The candidates are the best sets of
// experts, where a set is a group, or for a block a single expert.
void route_by_sigmoid(Machine& machine, const Route& op, int first, int rows, int thread) {
  const SigmoidRouting& rule = op.sigmoid;
  const int experts = op.logits.width;
  const bool by_block = rule.block_rows > 0;
  const int sets = by_block ? experts : rule.groups;
  const int set_size = experts / sets;
  auto* ranks = machine.thread_scratch[thread].reserve<float>((rows + 2) * experts);  // [rows, experts].
  float* set_values = ranks + rows * experts;
  float* barred = set_values + experts;  // 0 for a candidate, and -infinity for any other expert.

  std::fill_n(set_values, 2 * experts, -INFINITY);
  for (int row = 0; row < rows; ++row) {
    const float* logits = row_of(op.logits, first + row);
    const std::span<float> rank(ranks + row * experts, experts);
    for (int expert = 0; expert < experts; ++expert)
      rank[expert] = sigmoid(logits[expert]) + row_of(rule.bias, 0)[expert];
    for (int set = 0; set < sets; ++set) {
      set_values[set] =
          by_block ? std::max(set_values[set], rank[set]) : sum_of_best_two(rank.subspan(set * set_size, set_size));
    }
  }
  for (int kept = 0; kept < (by_block ? rule.block_experts : rule.top_groups); ++kept) {
    std::fill_n(barred + take_largest(machine.kernels, set_values, sets) * set_size, set_size, 0.0F);
  }

  for (int row = 0; row < rows; ++row) {
    float* rank = ranks + row * experts;
    for (int expert = 0; expert < experts; ++expert) rank[expert] += barred[expert];
    const std::span<ExpertChoice> choices(op.choices + (first + row) * op.top_k, op.top_k);
    float total = 1e-20F;
    for (ExpertChoice& choice : choices) {
      choice.expert = take_largest(machine.kernels, rank, experts);
      total += choice.weight = sigmoid(row_of(op.logits, first + row)[choice.expert]);
    }
    for (ExpertChoice& choice : choices) choice.weight *= op.renormalize ? rule.scale / total : rule.scale;
  }
}

}  // namespace

void route(Machine& machine, const Route& op) {
  if (op.logits.count == 0) return;
  STRETTO_CHECK(op.top_k > 0 && op.top_k <= op.logits.width);
  const int rows = op.logits.count;
  const int64_t work = int64_t{rows} * op.top_k * op.logits.width;
  if (!op.sigmoid.bias) {
    machine.pool.run(rows, work, [&](int row, int thread) { route_by_softmax(machine, op, row, thread); });
    return;
  }
  const int block = std::max(op.sigmoid.block_rows, 1);
  machine.pool.run(ceil_div(rows, block), work, [&](int index, int thread) {
    route_by_sigmoid(machine, op, index * block, std::min(block, rows - index * block), thread);
  });
}

}  // namespace stretto::cpu
