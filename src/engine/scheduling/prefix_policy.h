// When the prefix cache is filled, and how large it may grow.
#pragma once

#include <set>

#include "cache/prefix_cache.h"
#include "engine/job.h"

namespace stretto {

// A cache with full attention can be cut at any page, so storing a finished request is enough. Sliding windows and
// recurrent states cannot be cut, so they are also stored during the prefill, as snapshots: before the generation
// prompt, since templates rewrite the last turn, and wherever two prompts were seen to part.
class PrefixPolicy {
 public:
  // The lengths at which one request is still to be stored.
  using Snapshots = std::set<int>;

  PrefixPolicy(CachePool& pool, bool enabled) : pool_(pool), enabled_(enabled) {}

  bool serves(const Decoder& decoder) const { return enabled_ && decoder.shares_prefixes(); }

  // Starts a new decoder from the longest cached prefix.
  Snapshots restore(const Job& job, Decoder& decoder);

  // Whether `job` should wait for a running request that is about to compute the beginning of its prompt. It makes sure
  // that the shared part gets stored.
  bool should_wait_for(const Job& job, const Job& running, Decoder& decoder, Snapshots& snapshots);

  // Stores the snapshots that the request has reached.
  void store_reached(const Job& job, const Caches& caches, Snapshots& snapshots);

  // When it ends, or gives up its slot.
  void store_all(const Job& job, const Decoder& decoder);

  // Frees a part of the pool, if the cache holds anything; false if it was empty.
  bool evict_some();

  size_t bytes() const { return cache_.bytes(); }

 private:
  static void add_snapshot(int length, Decoder& decoder, Snapshots& snapshots);
  void store(const Job& job, const Caches& caches, int limit);

  CachePool& pool_;
  bool enabled_;
  PrefixCache cache_;
};

}  // namespace stretto
