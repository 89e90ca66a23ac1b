#include "decode/sequence.h"

#include <algorithm>

namespace stretto {

Sequence::Sequence(Settings settings, Prompt prompt, Listener& listener)
    : settings_(std::move(settings)),
      tokens_(std::move(prompt.tokens)),
      prompt_size_(size()),
      image_keys_(std::move(prompt.image_keys)),
      images_(std::move(prompt.images)),
      cache_salt_(prompt.cache_salt),
      grammar_(std::move(prompt.grammar)),
      listener_(listener) {}

bool Sequence::is_stop(Token token) const { return std::ranges::count(settings_.stop_tokens, token) > 0; }

bool Sequence::emit(const Score& score, int repeat_guard) {
  if (remaining() == 0) {  // The request only wanted its prompt scored.
    finish_reason_ = FinishReason::kLength;
    return false;
  }
  tokens_.push_back(score.token);
  if (is_stop(score.token) && (settings_.ends_at_stop_token || remaining() == 0)) {
    finish_reason_ = FinishReason::kStop;
  } else if (repeat_guard > 0 && ends_in_repeats(repeat_guard)) {
    finish_reason_ = FinishReason::kRepetition;
  }
  if (!listener_.on_token(score, /*shown=*/!finish_reason_)) finish_reason_ = FinishReason::kStop;
  if (!finish_reason_ && remaining() == 0) finish_reason_ = FinishReason::kLength;
  return !finish_reason_;
}

void Sequence::report_prompt_score(const Score& score) {
  ++prompt_scored_;
  listener_.on_prompt_score(score);
}

bool Sequence::ends_in_repeats(int count) const {
  if (size() - prompt_size_ < count) return false;
  return std::all_of(tokens_.rbegin(), tokens_.rbegin() + count, [&](Token token) { return token == tokens_.back(); });
}

}  // namespace stretto
