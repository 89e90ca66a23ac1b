#include "cache/prefix_cache.h"

#include <algorithm>

#include "base/keyed_random.h"

namespace stretto {
namespace {

constexpr int kTarget = 0;
constexpr int kDrafter = 1;

// The first page, of those below `length`, that some sliding group or the recurrent state needs there.
int first_snapshot_page(const CacheLayout& layout, int length) {
  int first = length / kPageSlots - (layout.state_bytes > 0);
  for (const PageGroup& group : layout.groups) {
    if (group.window > 0) first = std::min(first, group.first_visible_page(length));
  }
  return first;
}

}  // namespace

int shareable_length(std::span<const ImageKey> images, int limit) {
  int length = std::max(0, limit) / kPageSlots * kPageSlots;
  std::for_each(images.rbegin(), images.rend(), [&](const ImageKey& image) {
    if (image.begin < length && length < image.end) length = image.begin / kPageSlots * kPageSlots;
  });
  return length;
}

int shared_length(const PrefixKey& a, const PrefixKey& b) {
  if (a.salt != b.salt) return 0;
  int length = static_cast<int>(std::ranges::mismatch(a.tokens, b.tokens).in1 - a.tokens.begin());
  const auto [in_a, in_b] = std::ranges::mismatch(a.images, b.images);
  if (in_a != a.images.end()) length = std::min(length, in_a->begin);
  if (in_b != b.images.end()) length = std::min(length, in_b->begin);
  return shareable_length(a.images, length - 1);
}

// The nodes of the key's first pages, as far as they exist or, with `add`, can be made.
PrefixCache::Path PrefixCache::walk(const PrefixKey& key, int pages, bool add) {
  Path path;
  uint64_t hash = key.salt;
  auto first_image = key.images.begin();
  for (int begin = 0; begin < pages * kPageSlots; begin += kPageSlots) {
    Name name{path.empty() ? nullptr : path.back(), key.salt};
    std::copy_n(key.tokens.begin() + begin, name.tokens.size(), name.tokens.begin());
    while (first_image != key.images.end() && first_image->end <= begin) ++first_image;
    for (auto image = first_image; image != key.images.end() && image->begin <= begin + kPageSlots; ++image) {
      name.images.push_back(*image);
      hash = mix(hash + image->digest);
    }
    for (const Token token : name.tokens) hash = mix(hash + token);

    ++probes_;
    auto found = nodes_.find(hash);
    if (found == nodes_.end() && add) {
      found = nodes_.emplace(hash, Node{hash, name}).first;
      found->second.use = uses_.insert(uses_.begin(), {&found->second, false});
    }
    if (found == nodes_.end() || found->second.name != name) break;
    path.push_back(&found->second);
  }
  return path;
}

// For each node of the path, whether one model's cache can go on from its end.
std::vector<bool> PrefixCache::resumable(const Path& path, int model, const CacheLayout& layout) {
  std::vector<bool> answers;
  std::vector<int> unbroken_from(layout.groups.size());
  for (int page = 0; page < std::ssize(path); ++page) {
    const Holding& held = path[page]->holdings[model];
    const bool present = held.layout == &layout;
    bool complete = present && (layout.state_bytes == 0 || held.state);
    for (size_t group = 0; group < layout.groups.size(); ++group) {
      if (!present || !held.pages[group]) unbroken_from[group] = page + 1;
      complete &= unbroken_from[group] <= layout.groups[group].first_visible_page((page + 1) * kPageSlots);
    }
    answers.push_back(complete);
  }
  return answers;
}

int PrefixCache::restore(const PrefixKey& key, Caches& caches) {
  const Path path = walk(key, (static_cast<int>(key.tokens.size()) - 1) / kPageSlots, /*add=*/false);
  touch(path);
  const int agreed = shareable_length(key.images, static_cast<int>(path.size()) * kPageSlots);

  const std::vector<bool> target = resumable(path, kTarget, caches.target.layout());
  const std::vector<bool> drafter = caches.drafter ? resumable(path, kDrafter, caches.drafter->layout()) : target;
  int length = agreed;
  while (length > 0 && !(target[length / kPageSlots - 1] && drafter[length / kPageSlots - 1])) {
    length = shareable_length(key.images, length - 1);
  }
  if (length == 0) return agreed;

  const int pages = length / kPageSlots;
  const auto restored = [&](int model, const SequenceCache& empty) {
    for (int page = first_snapshot_page(empty.layout(), length); page < pages; ++page) touch_snapshot(*path[page]);
    const auto find_page = [&](int group, int page) { return path[page]->holdings[model].pages[group]; };
    return empty.restored(length, find_page, path[pages - 1]->holdings[model].state);
  };
  SequenceCache restored_target = restored(kTarget, caches.target);
  if (caches.drafter) *caches.drafter = restored(kDrafter, *caches.drafter);
  caches.target = std::move(restored_target);
  return agreed;
}

void PrefixCache::store(const PrefixKey& key, const Caches& caches, int limit) {
  limit = std::min({limit, caches.target.length(), static_cast<int>(key.tokens.size()) - 1});
  const Path path = walk(key, shareable_length(key.images, limit) / kPageSlots, /*add=*/true);
  touch(path);
  keep(path, kTarget, caches.target);
  if (caches.drafter) keep(path, kDrafter, *caches.drafter);
}

// Where a node has a page already it keeps that one, which has the same bits.
void PrefixCache::keep(const Path& path, int model, const SequenceCache& cache) {
  const CacheLayout& layout = cache.layout();
  for (int page = 0; page < std::min<int>(std::ssize(path), cache.length() / kPageSlots); ++page) {
    Holding& held = path[page]->holdings[model];
    if (held.layout == nullptr) held = {&layout, std::vector<PoolBuffer>(layout.groups.size())};
    if (held.layout != &layout) return;
    for (int group = 0; group < std::ssize(layout.groups); ++group) {
      if (!cache.page(group, page)) continue;
      if (layout.groups[group].window > 0) touch_snapshot(*path[page]);
      if (held.pages[group]) continue;
      held.pages[group] = cache.page(group, page);
      bytes_ += layout.groups[group].page_bytes;
    }
    if (layout.state_bytes == 0 || cache.state_length() != (page + 1) * kPageSlots) continue;
    touch_snapshot(*path[page]);
    if (held.state) continue;
    try {
      held.state = cache.copy_state();
      bytes_ += layout.state_bytes;
    } catch (const Error&) {
      // There is no room for the copy, and running requests come first. If the device has failed, a pass will say so.
    }
  }
}

void PrefixCache::touch(const Path& path) {
  std::for_each(path.rbegin(), path.rend(), [this](Node* node) { uses_.splice(uses_.begin(), uses_, node->use); });
}

// It goes just behind its node, which has just been touched, so it is dropped before the pages that it is useless
// without.
void PrefixCache::touch_snapshot(Node& node) {
  if (node.snapshot_use) uses_.erase(*node.snapshot_use);
  node.snapshot_use = uses_.insert(std::next(node.use), {&node, true});
}

void PrefixCache::release(Node& node, bool snapshot_only) {
  for (Holding& held : node.holdings) {
    if (held.state) bytes_ -= held.layout->state_bytes;
    held.state = nullptr;
    for (size_t group = 0; group < held.pages.size(); ++group) {
      const PageGroup& layout = held.layout->groups[group];
      if (!held.pages[group] || (snapshot_only && layout.window == 0)) continue;
      bytes_ -= layout.page_bytes;
      held.pages[group] = nullptr;
    }
  }
}

bool PrefixCache::evict() {
  if (uses_.empty()) return false;
  const auto [node, of_snapshot] = uses_.back();
  uses_.pop_back();
  release(*node, of_snapshot);
  if (of_snapshot) {
    node->snapshot_use.reset();
  } else {
    nodes_.erase(nodes_.find(node->hash));
  }
  return true;
}

size_t PrefixCache::host_bytes() const {
  constexpr size_t kHeapBytesPerNode = 256;  // Its lists of pages, and the containers' own links.
  return nodes_.size() * (sizeof(Node) + kHeapBytesPerNode);
}

}  // namespace stretto
