#include "decode/constraint.h"

#include <algorithm>

#include "base/error.h"

namespace stretto {

Constraint::Constraint(const Sequence& sequence)
    : sequence_(sequence),
      matcher_(sequence.grammar(), sequence.settings().stop_tokens),
      behind_(sequence.prompt_size()) {}

bool Constraint::walk(std::span<const Token> path) {
  const size_t shared = std::ranges::mismatch(ahead_, path).in1 - ahead_.begin();
  matcher_.roll_back(ahead_.size() - shared);
  ahead_.resize(shared);
  while (ahead_.size() < path.size() && matcher_.accept(path[ahead_.size()])) ahead_.push_back(path[ahead_.size()]);
  return ahead_.size() == path.size();
}

bool Constraint::allows(std::span<const Token> tokens) {
  if (behind_ < sequence_.size()) {
    const bool reply_is_valid = walk(sequence_.tokens().subspan(behind_));
    STRETTO_CHECK(reply_is_valid);
    behind_ = sequence_.size();
    ahead_.clear();
  }
  return walk(tokens);
}

std::span<const uint32_t> Constraint::mask_after(std::span<const Token> tokens, const Plan& plan) {
  if (!allows(tokens)) return {};
  const size_t score = plan.requests().size();
  if (masks_.size() <= score) masks_.resize(score + 1);
  std::vector<uint32_t>& mask = masks_[score];
  const int allowed = matcher_.fill(mask);
  if (allowed == 0) fail("no token of this model can continue the reply as its schema or grammar demands");
  return allowed == matcher_.vocab_size() ? std::span<const uint32_t>() : mask;
}

std::vector<Token> Constraint::forced_after(std::span<const Token> tokens) {
  const bool tokens_are_valid = allows(tokens);
  STRETTO_CHECK(tokens_are_valid);
  return matcher_.forced_tokens();
}

}  // namespace stretto
