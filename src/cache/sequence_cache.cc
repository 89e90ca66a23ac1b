#include "cache/sequence_cache.h"

#include <algorithm>

namespace stretto {
namespace {

// A sliding layer keeps this many slots beyond its window, so that a finished sequence can still be stored at a page
// boundary that its drafter's cache, which lags, has reached too.
constexpr int kSlidingSlack = 4 * kPageSlots;

}  // namespace

bool CacheLayout::keeps_everything() const {
  return state_bytes == 0 && std::ranges::all_of(groups, [](const PageGroup& group) { return group.window == 0; });
}

size_t CacheLayout::bytes(int length) const {
  size_t total = state_bytes;
  for (const PageGroup& group : groups) {
    total += group.page_bytes * (length / kPageSlots + 1 - group.first_visible_page(length - kSlidingSlack));
  }
  return total;
}

size_t CacheLayout::peak_bytes(int length, int rows) const {
  size_t total = state_bytes;
  for (const PageGroup& group : groups) {
    // A window may begin and end in the middle of a page.
    const int in_window = (group.window + kSlidingSlack + rows) / kPageSlots + 2;
    const int all = length / kPageSlots + 1;
    total += group.page_bytes * (group.window == 0 ? all : std::min(all, in_window));
  }
  return total;
}

SequenceCache::SequenceCache(const CacheLayout& layout, CachePool& pool)
    : layout_(&layout), pool_(&pool), groups_(layout.groups.size()) {}

void SequenceCache::reserve(int slots) {
  if (layout_->state_bytes > 0 && !state_) {
    state_ = pool_->acquire(layout_->state_bytes);
    pool_->backend().zero(state_.get(), layout_->state_bytes);
  }
  for (size_t group = 0; group < groups_.size(); ++group) {
    Pages& pages = groups_[group];
    while (std::ssize(pages.buffers) * kPageSlots < slots) {
      pages.buffers.push_back(pool_->acquire(layout_->groups[group].page_bytes));
      pages.table.push_back(pages.buffers.back().get());
    }
  }
}

void SequenceCache::gather_path(std::span<const int> path) {
  std::vector<SlotMove> moves;
  for (int i = 0; i < std::ssize(path); ++i) {
    if (path[i] != i) moves.push_back({length_ + path[i], length_ + i});
  }
  if (moves.empty()) return;
  for (size_t group = 0; group < groups_.size(); ++group) {
    const PageGroup& layout = layout_->groups[group];
    pool_->backend().move_kv({layout.shape, layout.layers, groups_[group].table, moves});
  }
}

void SequenceCache::trim() {
  for (size_t group = 0; group < groups_.size(); ++group) {
    Pages& pages = groups_[group];
    for (; pages.first < layout_->groups[group].first_visible_page(length_ - kSlidingSlack); ++pages.first) {
      pages.buffers[pages.first] = nullptr;
      pages.table[pages.first] = nullptr;
    }
  }
}

PoolBuffer SequenceCache::copy_of(const PoolBuffer& state) const {
  if (!state) return nullptr;
  PoolBuffer copy = pool_->acquire(layout_->state_bytes);
  pool_->backend().copy(state.get(), copy.get(), layout_->state_bytes);
  return copy;
}

SequenceCache SequenceCache::restored(int length, const std::function<PoolBuffer(int group, int index)>& page,
                                      const PoolBuffer& state) const {
  SequenceCache cache(*layout_, *pool_);
  cache.length_ = cache.state_length_ = length;
  cache.state_ = copy_of(state);
  for (int group = 0; group < std::ssize(groups_); ++group) {
    Pages& pages = cache.groups_[group];
    pages.first = layout_->groups[group].first_visible_page(length);
    for (int index = 0; index < length / kPageSlots; ++index) {
      pages.buffers.push_back(index < pages.first ? nullptr : page(group, index));
      pages.table.push_back(pages.buffers.back().get());
    }
  }
  return cache;
}

}  // namespace stretto
