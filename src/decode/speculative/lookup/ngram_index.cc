#include "decode/speculative/lookup/ngram_index.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/keyed_random.h"

namespace stretto {
namespace {

constexpr int kMaxChainSteps = 8;

struct MatchLevel {
  int min_length;
  double prior_acceptance;
};
constexpr std::array<MatchLevel, DraftOffer::kQualityLevels / 2> kMatchLevels = {
    {{1, 0.2}, {2, 0.4}, {3, 0.55}, {6, 0.8}, {16, 0.95}}};

}  // namespace

int match_length(std::span<const Token> a, std::span<const Token> b) {
  a = a.last(std::min<size_t>(a.size(), kMaxMatch));
  return static_cast<int>(std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first - a.rbegin());
}

DraftOffer copy_offer(int drafts, int match, int source) {
  if (match == 0) return {};
  constexpr int kLevels = kMatchLevels.size();
  int level = kLevels - 1;
  while (kMatchLevels[level].min_length > match) --level;
  return {drafts, source * kLevels + level, kMatchLevels[level].prior_acceptance};
}

NgramIndex::NgramIndex(int expected_tokens)
    : latest_(std::bit_ceil(static_cast<unsigned>(expected_tokens)), Links{-1, -1, -1, -1}) {}

template <class Visit>
void NgramIndex::for_each_bucket(std::span<const Token> tokens, uint64_t salt, Visit visit) const {
  uint64_t hash = salt;
  size_t index = 0;
  for (int length = 1; length <= std::min<ptrdiff_t>(std::ssize(tokens), kLengths.back()); ++length) {
    hash = mix(hash + tokens[tokens.size() - length]);
    if (length == kLengths[index]) visit(index++, hash & (latest_.size() - 1));
  }
}

void NgramIndex::add(int position, std::span<const Token> before, uint64_t salt) {
  if (position >= std::ssize(previous_)) previous_.resize(position + 1);
  for_each_bucket(before, salt, [&](size_t length, size_t bucket) {
    previous_[position][length] = std::exchange(latest_[bucket][length], position);
  });
}

void NgramIndex::candidates(std::span<const Token> context, std::vector<int>& positions, uint64_t salt) const {
  for_each_bucket(context, salt, [&](size_t length, size_t bucket) {
    int position = latest_[bucket][length];
    for (int step = 0; step < kMaxChainSteps && position >= 0; ++step) {
      positions.push_back(position);
      position = previous_[position][length];
    }
  });
}

}  // namespace stretto
