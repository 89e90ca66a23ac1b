#include "decode/diffusion/guide.h"

#include <algorithm>

namespace stretto {

bool Guide::has_pinned_all(int size) const {
  if (pinned() >= std::min(size, sequence_.remaining())) return true;
  return !pinned_.empty() && sequence_.is_stop(pinned_.back()) && sequence_.settings().ends_at_stop_token;
}

void Guide::restrict(int row, const Plan& plan, ScoreRequest& request) {
  if (!steering_ || row != pinned()) return;
  request.allowed = constraint_.mask_after(pinned_, plan);
  request.belief_top_k = 0;  // The top tokens may all be ruled out.
}

bool Guide::try_pin(Token token) {
  pinned_.push_back(token);
  const bool allowed = constraint_.allows(pinned_);
  if (!allowed) pinned_.pop_back();
  return allowed;
}

bool Guide::pin(std::span<Score> picks, const std::function<bool(int row)>& is_settled) {
  const int size = static_cast<int>(picks.size());
  bool stale = false;
  while (!has_pinned_all(size)) {
    if (!stale && is_settled(pinned())) {
      if (try_pin(picks[pinned()].token)) continue;
      steering_ = stale = true;
    }
    if (!steering_) break;
    const int first = pinned();
    for (const Token token : constraint_.forced_after(pinned_)) {
      if (has_pinned_all(size) || !try_pin(token)) break;
      Score& pick = picks[pinned() - 1];
      if (pick.token == token) continue;
      pick = {.token = token, .best = token};
      stale = true;
    }
    if (pinned() == first) break;
  }
  return stale;
}

void Guide::end_block() {
  sequence_.steered = steering_;
  pinned_.clear();
}

}  // namespace stretto
