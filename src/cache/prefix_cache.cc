#include "cache/prefix_cache.h"

#include <algorithm>

namespace stretto {
namespace {

// Lookups scan the entries, which at this number costs far less than tokenizing the prompt.
constexpr size_t kMaxEntries = 256;

int common_length(const PrefixKey& a, const PrefixKey& b) {
  int length = static_cast<int>(std::ranges::mismatch(a.tokens, b.tokens).in1 - a.tokens.begin());
  const auto [in_a, in_b] = std::ranges::mismatch(a.images, b.images);
  if (in_a != a.images.end()) length = std::min(length, in_a->begin);
  if (in_b != b.images.end()) length = std::min(length, in_b->begin);
  return length;
}

// The longest shareable length up to `limit` at which the target's cache, and the drafter's if wanted, can be forked.
int forkable_length(const PrefixKey& key, const Caches& caches, bool with_drafter, int limit) {
  if (with_drafter) limit = std::min(limit, caches.drafter->length());
  const int length = shareable_length(key.images, std::min(limit, caches.target.length()));
  if (caches.target.forkable_length(length) != length) return 0;
  return with_drafter && caches.drafter->forkable_length(length) != length ? 0 : length;
}

// How much of `key` an entry can supply to a request with this drafter.
int hit_length(const PrefixKey& entry_key, const Caches& entry, const PrefixKey& key, const CacheLayout* drafter) {
  if (drafter != nullptr && entry.drafter_layout != drafter) return 0;
  return forkable_length(key, entry, drafter != nullptr, common_length(entry_key, key) - 1);
}

Caches fork(const Caches& caches, int length, const CacheLayout* drafter) {
  Caches copy{caches.target.fork(length), std::nullopt, drafter};
  if (drafter != nullptr) copy.drafter = caches.drafter->fork(length);
  return copy;
}

}  // namespace

int shareable_length(std::span<const ImageKey> images, int limit) {
  int length = std::max(0, limit) / kPageSlots * kPageSlots;
  std::for_each(images.rbegin(), images.rend(), [&](const ImageKey& image) {
    if (image.begin < length && length < image.end) length = image.begin / kPageSlots * kPageSlots;
  });
  return length;
}

int PrefixCache::restore(const PrefixKey& key, Caches& caches) {
  int agreed = 0;
  int longest = 0;
  auto best = entries_.end();
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    agreed = std::max(agreed, common_length(entry->key(), key) - 1);
    const int length = hit_length(entry->key(), entry->caches, key, caches.drafter_layout);
    if (length > longest) {
      longest = length;
      best = entry;
    }
  }
  if (longest > 0) {
    entries_.splice(entries_.begin(), entries_, best);
    caches = fork(best->caches, longest, caches.drafter_layout);
  }
  return shareable_length(key.images, agreed);
}

void PrefixCache::store(const PrefixKey& key, const Caches& caches, int limit) {
  const CacheLayout* drafter = caches.drafter_layout;
  limit = std::min(limit, static_cast<int>(key.tokens.size()) - 1);
  const int length = forkable_length(key, caches, drafter != nullptr, limit);
  if (length == 0) return;
  const auto supplies_it = [&](const Entry& entry) {
    return hit_length(entry.key(), entry.caches, key, drafter) >= length;
  };
  if (std::ranges::any_of(entries_, supplies_it)) return;

  try {
    entries_.push_front({{key.tokens.begin(), key.tokens.begin() + length + 1},
                         {key.images.begin(), key.images.end()},
                         fork(caches, length, drafter)});
  } catch (const Error&) {
    return;  // No room for a copy of the recurrent state; running requests come first.
  }
  const Entry& added = entries_.front();
  entries_.remove_if([&](const Entry& entry) {
    return &entry != &added && hit_length(added.key(), added.caches, entry.key(), entry.caches.drafter_layout) >=
                                   entry.caches.target.length();
  });
  if (entries_.size() > kMaxEntries) evict();
}

size_t PrefixCache::bytes() const {
  std::unordered_map<const std::byte*, size_t> sizes;
  for (const Entry& entry : entries_) {
    entry.caches.target.list_buffers(sizes);
    if (entry.caches.drafter) entry.caches.drafter->list_buffers(sizes);
  }
  size_t total = 0;
  for (const auto& [buffer, size] : sizes) total += size;
  return total;
}

bool PrefixCache::evict() {
  if (entries_.empty()) return false;
  entries_.pop_back();
  return true;
}

}  // namespace stretto
