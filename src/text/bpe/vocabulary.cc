#include "text/bpe/vocabulary.h"

#include <bit>
#include <utility>

#include "base/error.h"

namespace stretto::bpe {
namespace {

uint32_t hash_of(std::string_view text) { return static_cast<uint32_t>(std::hash<std::string_view>{}(text)); }

}  // namespace

void TokenStrings::set(Token token, std::string_view text) {
  STRETTO_CHECK(token >= 0 && token < kMaxTokens);
  if (text.size() > kMaxTokenBytes) fail("token {} is longer than {} bytes", token, kMaxTokenBytes);
  if (bytes_.size() + text.size() > UINT32_MAX) fail("the vocabulary is larger than 4 GB");
  if (token >= size()) places_.resize(token + 1);
  places_[token] = {static_cast<uint32_t>(bytes_.size()), static_cast<uint32_t>(text.size())};
  bytes_ += text;
}

Vocabulary::Vocabulary(TokenStrings texts)
    : texts_(std::move(texts)), slots_(std::bit_ceil(2 * static_cast<size_t>(texts_.size()))) {
  for (Token token = 0; token < texts_.size(); ++token) {
    if (texts_[token].empty()) continue;
    const uint32_t hash = hash_of(texts_[token]);
    slots_[slot_of(texts_[token], hash)] = {hash, token};
  }
}

Token Vocabulary::find(std::string_view text) const { return slots_[slot_of(text, hash_of(text))].token; }

size_t Vocabulary::slot_of(std::string_view text, uint32_t hash) const {
  const size_t mask = slots_.size() - 1;
  for (size_t at = hash & mask;; at = (at + 1) & mask) {
    const Slot& slot = slots_[at];
    if (slot.token == kNoToken || (slot.hash == hash && texts_[slot.token] == text)) return at;
  }
}

}  // namespace stretto::bpe
