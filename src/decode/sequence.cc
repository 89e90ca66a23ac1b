#include "decode/sequence.h"

#include <algorithm>

namespace stretto {

Sequence::Sequence(Settings settings, Prompt prompt, Listener& listener)
    : settings_(std::move(settings)),
      tokens_(std::move(prompt.tokens)),
      prompt_size_(size()),
      image_keys_(std::move(prompt.image_keys)),
      images_(std::move(prompt.images)),
      grammar_(std::move(prompt.grammar)),
      listener_(listener) {}

bool Sequence::is_stop(Token token) const { return std::ranges::count(settings_.stop_tokens, token) > 0; }

bool Sequence::emit(const Score& score) {
  tokens_.push_back(score.token);
  if (is_stop(score.token) && (settings_.masked.eos_early_stop || remaining() == 0)) {
    finish_reason_ = FinishReason::kStop;
  } else if (repeats_too_often()) {
    finish_reason_ = FinishReason::kRepetition;
  }
  if (!listener_.on_token(score, /*shown=*/!finish_reason_)) finish_reason_ = FinishReason::kStop;
  if (!finish_reason_ && remaining() == 0) finish_reason_ = FinishReason::kLength;
  return !finish_reason_;
}

// The guard is against turbo's frozen rows, which steering does without. There it would only cut indentation and
// digits.
bool Sequence::repeats_too_often() const {
  const bool freezes = settings_.method == Method::kTurboDiffusion && !counters.steered;
  const int guard = freezes ? settings_.turbo.repeat_guard : 0;
  if (guard == 0 || size() - prompt_size_ < guard) return false;
  return std::all_of(tokens_.rbegin(), tokens_.rbegin() + guard, [&](Token token) { return token == tokens_.back(); });
}

}  // namespace stretto
