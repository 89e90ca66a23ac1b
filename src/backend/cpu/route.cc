#include "backend/cpu/route.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "base/error.h"

namespace stretto::cpu {
namespace {

void route_row(Machine& machine, const Route& op, int row, int thread) {
  const Kernels& kernels = machine.kernels;
  const int experts = op.logits.width;
  const float* logits = row_of(op.logits, row);
  auto* left = machine.thread_scratch[thread].reserve<float>(experts);
  std::copy_n(logits, experts, left);

  const std::span<ExpertChoice> choices(op.choices + row * op.top_k, op.top_k);
  for (ExpertChoice& choice : choices) {
    // A row of NaN finds nothing, and goes to expert 0.
    choice.expert = kernels.find_at_least(left, 0, experts, kernels.largest(left, experts)) % experts;
    left[choice.expert] = -INFINITY;
  }
  const float largest = logits[choices.front().expert];
  float total = 0;
  for (ExpertChoice& choice : choices) total += choice.weight = std::exp(logits[choice.expert] - largest);
  if (!op.renormalize) total = kernels.exponentiate(logits, experts, largest, 1, nullptr).sum;
  for (ExpertChoice& choice : choices) {
    choice.weight *= (op.expert_scale ? row_of(op.expert_scale, 0)[choice.expert] : 1) / total;
  }
}

}  // namespace

void route(Machine& machine, const Route& op) {
  if (op.logits.count == 0) return;
  STRETTO_CHECK(op.top_k > 0 && op.top_k <= op.logits.width);
  machine.pool.run(op.logits.count, int64_t{op.logits.count} * op.top_k * op.logits.width,
                   [&](int row, int thread) { route_row(machine, op, row, thread); });
}

}  // namespace stretto::cpu
