// Finds where a sequence's last tokens also stand in some text, in a time that does not grow with that text.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "base/token.h"
#include "decode/speculative/block_policy.h"

namespace stretto {

// A match this long is as good as any.
inline constexpr int kMaxMatch = 24;

// How many tokens, up to kMaxMatch, the ends of `a` and `b` have in common.
int match_length(std::span<const Token> a, std::span<const Token> b);

// The offer of a drafter that copies what followed a match of this length. A kind of drafter has room for the levels
// of two sources, and `source` is 0 or 1.
DraftOffer copy_offer(int drafts, int match, int source = 0);

// Hash chains, as in zlib, over the n-grams of a few lengths. The owner keeps the text, and checks each candidate
// against it: a chain also holds other n-grams with the same hash, and positions that were overwritten since.
class NgramIndex {
 public:
  // Beyond `expected_tokens` it keeps working, and misses more of the older matches.
  explicit NgramIndex(int expected_tokens);

  // Notes that `position` follows the tokens `before`. `salt` keeps unrelated texts in different chains.
  void add(int position, std::span<const Token> before, uint64_t salt = 0);

  // Appends a bounded number of positions that may follow the last tokens of `context`. Some may repeat.
  void candidates(std::span<const Token> context, std::vector<int>& positions, uint64_t salt = 0) const;

 private:
  static constexpr std::array<int, 4> kLengths = {1, 2, 4, 12};
  using Links = std::array<int32_t, kLengths.size()>;  // A position for each length; -1 is none.

  // Calls visit(index of the length, bucket) for each n-gram that `tokens` ends with.
  template <class Visit>
  void for_each_bucket(std::span<const Token> tokens, uint64_t salt, Visit visit) const;

  std::vector<Links> latest_;    // By bucket.
  std::vector<Links> previous_;  // By position: the one before it in its bucket.
};

}  // namespace stretto
