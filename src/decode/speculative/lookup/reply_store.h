// The latest finished replies, from which lookup drafts for later requests. Agents repeat much of what they wrote
// before.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "decode/speculative/lookup/ngram_index.h"

namespace stretto {

// A ring of tokens, which takes about 24 bytes for each once it is full. The speed of a reply shows how well it was
// drafted, so a request finds only the replies that have its own cache salt.
class ReplyStore {
 public:
  explicit ReplyStore(int capacity = 1 << 20) : capacity_(capacity) {}

  // Overwrites the oldest replies if it must. Of one that is longer than the ring, it keeps the beginning.
  void add(std::span<const Token> tokens, uint64_t salt);

  // Returns the length of the longest match with the end of `context`, and lists the places that have it, the latest
  // first. Matches of a single token do not count.
  int find(std::span<const Token> context, uint64_t salt, std::vector<int>& places) const;

  // Up to `count` tokens that follow those places. Where they part, the majority goes on. This uses up `places`.
  void continue_from(std::vector<int>& places, int count, std::vector<Token>& tokens) const;

 private:
  // A reply starts at a multiple of this, and is padded to the next with at least one kNoToken.
  static constexpr int kAlignment = 32;

  int capacity_;
  int next_ = 0;
  std::vector<Token> ring_;
  std::vector<uint64_t> salts_;  // For each kAlignment tokens.
  std::optional<NgramIndex> index_;
};

}  // namespace stretto
