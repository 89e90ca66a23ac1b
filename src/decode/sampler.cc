#include "decode/sampler.h"

#include <algorithm>

#include "base/keyed_random.h"

namespace stretto {

size_t Sampler::Table::find_or_add(Token token) {
  const auto at = std::ranges::lower_bound(adjustments, token, {}, &Adjustment::token);
  const auto index = at - adjustments.begin();
  if (at == adjustments.end() || at->token != token) {
    adjustments.insert(at, {.token = token});
    counts.insert(counts.begin() + index, 0);
  }
  return index;
}

Sampler::Sampler(const Sequence& sequence)
    : sequence_(sequence),
      settings_(sequence.settings().sampling),
      penalizes_(settings_.repetition_penalty != 1 || settings_.presence_penalty != 0 ||
                 settings_.frequency_penalty != 0) {
  for (const auto& [token, bias] : settings_.logit_bias) {
    const size_t index = table_.find_or_add(token);
    table_.adjustments[index].bias = bias;
  }
  suppress(table_, settings_.suppressed);
  if (!settings_.suppressed_first.empty()) suppress(first_table_ = table_, settings_.suppressed_first);
  if (sequence.grammar()) constraint_.emplace(sequence);
}

// The bias is finite, so that a grammar that allows only suppressed tokens still has one to pick.
void Sampler::suppress(Table& table, std::span<const Token> tokens) {
  constexpr float kSuppressingBias = -1e30F;
  for (const Token token : tokens) {
    const size_t index = table.find_or_add(token);
    table.adjustments[index].bias = kSuppressingBias;
  }
}

// As in vLLM, the repetition penalty covers the prompt too, and the other two only the reply.
void Sampler::count(Table& table, Token token, bool in_reply) const {
  if (!in_reply && settings_.repetition_penalty == 1) return;
  const size_t index = table.find_or_add(token);
  Adjustment& adjustment = table.adjustments[index];
  adjustment.repetition = settings_.repetition_penalty;
  if (in_reply) adjustment.penalty = settings_.presence_penalty + settings_.frequency_penalty * ++table.counts[index];
}

ScoreRequest Sampler::unadjusted(int position, int step) const {
  return {.temperature = settings_.temperature,
          .top_k = settings_.top_k,
          .top_p = settings_.top_p,
          .min_p = settings_.min_p,
          .key = position_key(settings_.seed, position, step)};
}

ScoreRequest Sampler::denoising(int position, int step) const {
  ScoreRequest request = unadjusted(position, step);
  const bool first = position == sequence_.prompt_size() && !settings_.suppressed_first.empty();
  request.adjustments = (first ? first_table_ : table_).adjustments;
  request.alternatives = settings_.top_logprobs;
  return request;
}

ScoreRequest Sampler::next_token(Plan& plan, std::span<const Token> drafts) {
  const int position = sequence_.size() + static_cast<int>(drafts.size());
  ScoreRequest request = denoising(position, 0);
  if (constraint_) request.allowed = constraint_->mask_after(drafts, plan);
  if (!penalizes_) return request;
  for (; counted_ < sequence_.size(); ++counted_) {
    count(table_, sequence_.tokens()[counted_], counted_ >= sequence_.prompt_size());
  }
  with_drafts_ = table_;
  if (position == sequence_.prompt_size()) suppress(with_drafts_, settings_.suppressed_first);
  for (const Token token : drafts) count(with_drafts_, token, /*in_reply=*/true);
  request.adjustments = plan.new_adjustments() = with_drafts_.adjustments;
  return request;
}

ScoreRequest Sampler::draft(int position, float noise_weight) const {
  if (noise_weight == 0) return {};
  ScoreRequest request = unadjusted(position, 0);
  request.noise_weight = noise_weight;
  return request;
}

}  // namespace stretto
