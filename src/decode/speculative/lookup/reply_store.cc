#include "decode/speculative/lookup/reply_store.h"

#include <algorithm>

#include "base/rounding.h"

namespace stretto {

void ReplyStore::add(std::span<const Token> tokens, uint64_t salt) {
  if (!index_) index_.emplace(capacity_ / 4);
  tokens = tokens.first(std::min<size_t>(tokens.size(), capacity_ - kAlignment));
  const int size = static_cast<int>(tokens.size());
  const int padded = round_up(size + 1, kAlignment);
  if (next_ + padded > capacity_) next_ = 0;
  ring_.resize(std::max<size_t>(ring_.size(), next_ + padded));
  salts_.resize(ring_.size() / kAlignment);

  std::fill_n(std::ranges::copy(tokens, ring_.begin() + next_).out, padded - size, kNoToken);
  std::fill_n(salts_.begin() + next_ / kAlignment, padded / kAlignment, salt);
  for (int i = 1; i < size; ++i) index_->add(next_ + i, tokens.first(i), salt);
  next_ += padded;
}

int ReplyStore::find(std::span<const Token> context, uint64_t salt, std::vector<int>& places) const {
  places.clear();
  if (!index_) return 0;
  index_->candidates(context, places, salt);
  const auto match = [&](int place) {
    if (salts_[place / kAlignment] != salt || ring_[place] == kNoToken) return 0;
    return match_length(context, std::span(ring_).first(place));
  };
  int longest = 2;
  for (const int place : places) longest = std::max(longest, match(place));
  std::erase_if(places, [&](int place) { return match(place) < longest; });

  const auto age = [&](int place) { return (next_ - place + capacity_) % capacity_; };
  std::ranges::sort(places, {}, age);
  places.erase(std::unique(places.begin(), places.end()), places.end());
  return places.empty() ? 0 : longest;
}

void ReplyStore::continue_from(std::vector<int>& places, int count, std::vector<Token>& tokens) const {
  for (int depth = 0; depth < count; ++depth) {
    const auto token_of = [&](int place) { return ring_[place + depth]; };
    std::erase_if(places, [&](int place) { return token_of(place) == kNoToken; });
    if (places.empty()) return;
    const auto votes = [&](int place) { return std::ranges::count(places, token_of(place), token_of); };
    const Token winner = token_of(*std::ranges::max_element(places, {}, votes));
    std::erase_if(places, [&](int place) { return token_of(place) != winner; });
    tokens.push_back(winner);
  }
}

}  // namespace stretto
