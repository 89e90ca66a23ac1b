#include "engine/scheduling/prefix_policy.h"

#include <algorithm>

namespace stretto {
namespace {

// A prompt that is being scored must run every row that has no score yet.
PrefixKey usable_key(const Sequence& sequence) {
  PrefixKey key = sequence.key();
  if (sequence.prompt_scored() < sequence.prompt_scoring_end())
    key.tokens = key.tokens.first(sequence.prompt_scored() + 1);
  return key;
}

// Two tokens must follow a snapshot: one for the cache's key, and one so that the drafter is still prefilling.
int snapshot_length(const Sequence& sequence, int limit) {
  return shareable_length(sequence.key().images, std::min(limit, sequence.size() - 2));
}

// A drafter's cache catches up with the target's a step later.
int complete_length(const Caches& caches) {
  return caches.drafter ? std::min(caches.drafter->length(), caches.target.length()) : caches.target.length();
}

}  // namespace

void PrefixPolicy::add_snapshot(int length, Decoder& decoder, Snapshots& snapshots) {
  const Caches& caches = decoder.caches;
  const bool recurrent =
      caches.target.layout().state_bytes > 0 || (caches.drafter && caches.drafter->layout().state_bytes > 0);
  if (snapshots.insert(length).second && recurrent) decoder.pauses.push_back(length);
}

PrefixPolicy::Snapshots PrefixPolicy::restore(const Job& job, Decoder& decoder) {
  if (!serves(decoder)) return {};
  int agreed = 0;
  try {
    agreed = cache_.restore(usable_key(job.sequence), decoder.caches);
  } catch (const CacheFull&) {
    // There is no room for a copy of the recurrent state. The request starts from nothing, and planning makes room.
  }
  Snapshots snapshots;
  for (const int limit : {std::min(agreed, job.stable_length - 1), job.stable_length - 1}) {
    const int length = snapshot_length(job.sequence, limit);
    if (length > decoder.caches.target.length()) add_snapshot(length, decoder, snapshots);
  }
  return snapshots;
}

bool PrefixPolicy::should_wait_for(const Job& job, const Job& running, Decoder& decoder, Snapshots& snapshots) {
  if (!serves(decoder)) return false;
  const bool pending = decoder.prefilling() || !snapshots.empty();
  const int shared = pending ? shared_length(usable_key(job.sequence), running.sequence.key()) : 0;
  const int length = snapshot_length(running.sequence, shared);
  if (length == 0) return false;
  if (length > decoder.caches.target.length()) add_snapshot(length, decoder, snapshots);
  if (snapshots.contains(length) && decoder.prefilling()) return true;
  store(running, decoder.caches, length);
  return false;
}

void PrefixPolicy::store_reached(const Job& job, const Caches& caches, Snapshots& snapshots) {
  for (; !snapshots.empty() && *snapshots.begin() <= complete_length(caches); snapshots.erase(snapshots.begin())) {
    store(job, caches, *snapshots.begin());
  }
}

void PrefixPolicy::store_all(const Job& job, const Decoder& decoder) {
  if (serves(decoder)) store(job, decoder.caches, job.sequence.size());
}

// The cache may fill half of the pool, so that memory stays near what requests need.
void PrefixPolicy::store(const Job& job, const Caches& caches, int limit) {
  const size_t half = pool_.limit_bytes() / 2;
  while ((pool_.used_bytes() > half && cache_.bytes() > half) || cache_.host_bytes() > half) cache_.evict();
  cache_.store(job.sequence.key(), caches, limit);
}

// A slab's worth at a time, so that a request is not planned again for every page.
bool PrefixPolicy::evict_some() {
  const size_t goal = pool_.used_bytes() - std::min(pool_.used_bytes(), CachePool::slack_bytes(pool_.limit_bytes()));
  if (!cache_.evict()) return false;
  while (pool_.used_bytes() > goal && cache_.evict()) {
  }
  return true;
}

}  // namespace stretto
