#include "decode/diffusion/given_rows.h"

#include <algorithm>
#include <vector>

namespace stretto {

GivenRows::GivenRows(const Sequence& sequence) : sequence_(sequence), rows_(sequence.settings().given) {
  const auto last = std::ranges::find(rows_.rbegin(), rows_.rend(), GivenKind::kPinned, &GivenRow::kind);
  pinned_end_ = static_cast<int>(rows_.rend() - last);
}

GivenRow GivenRows::operator[](int row) const {
  return emitted() + row < std::ssize(rows_) ? rows_[emitted() + row] : GivenRow();
}

int GivenRows::rows_wanted() const {
  return std::max(sequence_.remaining(), static_cast<int>(rows_.size()) - emitted());
}

void GivenRows::restrict(int row, Plan& plan, ScoreRequest& request) const {
  if (row >= sequence_.remaining()) request.alternatives = 0;
  if (emitted() + row >= pinned_end_) return;
  const std::vector<Token>& stop_tokens = sequence_.settings().stop_tokens;
  forbid(stop_tokens, plan, request);
  // The candidates are cut to the belief's tokens, of which one must be left.
  if (request.belief_top_k > 0) {
    request.belief_top_k = std::max(request.belief_top_k, static_cast<int>(stop_tokens.size()) + 1);
  }
}

void forbid(std::span<const Token> tokens, Plan& plan, ScoreRequest& request) {
  constexpr float kForbiddingBias = -1e9F;  // Beyond any logit or bias, yet finite at the lowest temperature.
  if (tokens.empty()) return;
  std::vector<Adjustment>& adjustments = plan.new_adjustments();
  adjustments.assign(request.adjustments.begin(), request.adjustments.end());
  for (const Token token : tokens) {
    auto at = std::ranges::lower_bound(adjustments, token, {}, &Adjustment::token);
    if (at == adjustments.end() || at->token != token) at = adjustments.insert(at, {.token = token});
    at->bias = kForbiddingBias;
  }
  request.adjustments = adjustments;
}

}  // namespace stretto
