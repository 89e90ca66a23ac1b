// Keeps the caches of earlier prompts, so that a request with the same beginning skips that part of its prefill.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "base/token.h"
#include "cache/sequence_cache.h"

namespace stretto {

// The positions of an image in a prompt, and its pixels' digest.
struct ImageKey {
  int begin = 0;
  int end = 0;
  uint64_t digest = 0;

  bool operator==(const ImageKey&) const = default;
};

struct PrefixKey {
  std::span<const Token> tokens;
  std::span<const ImageKey> images;
  uint64_t salt = 0;
};

// The caches of one sequence.
struct Caches {
  SequenceCache target;
  std::optional<SequenceCache> drafter;
  const CacheLayout* drafter_layout = nullptr;  // Tells drafters apart.
};

// Entries are forks of whole sequences, which share their pages. A hit always leaves at least one equal token after
// it: a request needs a row to run, and the last entry of an EAGLE or MTP cache depends on the next token.
class PrefixCache {
 public:
  // Replaces the empty `caches` by the longest hit that can serve all of them. Returns how far some entry agrees with
  // the key, in whole pages: where that is beyond the hit, storing that prefix would help later requests.
  int restore(const PrefixKey& key, Caches& caches);

  // Keeps the longest prefix up to `limit` that can be forked, if any. It never fails for lack of memory.
  void store(const PrefixKey& key, const Caches& caches, int limit);

  // Drops the entry that was used longest ago; false if there was none.
  bool evict();

  // Walks every page, so it is for reports and not for the hot loop.
  size_t bytes() const;

 private:
  struct Entry {
    std::vector<Token> tokens;  // One more than the caches hold.
    std::vector<ImageKey> images;
    Caches caches;

    PrefixKey key() const { return {tokens, images}; }
  };

  std::list<Entry> entries_;  // The most recently used first.
};

// The last page boundary up to `limit` that is not inside an image.
int shareable_length(std::span<const ImageKey> images, int limit);

}  // namespace stretto
