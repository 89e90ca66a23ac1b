#include "cache/sequence_cache.h"

#include <algorithm>

#include "base/error.h"

namespace stretto {
namespace {

// A sliding layer keeps this many slots beyond its window, so that a finished sequence can still be forked at a page
// boundary that its drafter's cache, which lags, has reached too.
constexpr int kSlidingSlack = 4 * kPageSlots;

int first_visible_page(const PageGroup& group, int length) {
  return group.window == 0 ? 0 : std::max(0, length - group.window) / kPageSlots;
}

}  // namespace

bool CacheLayout::keeps_everything() const {
  return state_bytes == 0 && std::ranges::all_of(groups, [](const PageGroup& group) { return group.window == 0; });
}

size_t CacheLayout::bytes(int length) const {
  size_t total = state_bytes;
  for (const PageGroup& group : groups) {
    total += group.page_bytes * (length / kPageSlots + 1 - first_visible_page(group, length - kSlidingSlack));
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
    for (; pages.first < first_visible_page(layout_->groups[group], length_ - kSlidingSlack); ++pages.first) {
      pages.buffers[pages.first] = nullptr;
      pages.table[pages.first] = nullptr;
    }
  }
}

int SequenceCache::forkable_length(int limit) const {
  const int length = std::min(limit, length_) / kPageSlots * kPageSlots;
  if (layout_->state_bytes > 0 && state_length_ != length) return 0;
  for (size_t group = 0; group < groups_.size(); ++group) {
    if (groups_[group].first > first_visible_page(layout_->groups[group], length)) return 0;
  }
  return length;
}

SequenceCache SequenceCache::fork(int length) const {
  STRETTO_CHECK(length > 0 && forkable_length(length) == length);
  SequenceCache copy(*layout_, *pool_);
  copy.length_ = copy.state_length_ = length;
  for (size_t group = 0; group < groups_.size(); ++group) {
    const Pages& pages = groups_[group];
    const int count = length / kPageSlots;
    copy.groups_[group] = {{pages.buffers.begin(), pages.buffers.begin() + count},
                           {pages.table.begin(), pages.table.begin() + count},
                           pages.first};
  }
  copy.trim();
  if (state_) {
    copy.state_ = pool_->acquire(layout_->state_bytes);
    pool_->backend().copy(state_.get(), copy.state_.get(), layout_->state_bytes);
  }
  return copy;
}

void SequenceCache::list_buffers(std::unordered_map<const std::byte*, size_t>& sizes) const {
  if (state_) sizes[state_.get()] = layout_->state_bytes;
  for (size_t group = 0; group < groups_.size(); ++group) {
    for (const std::byte* page : page_table(group).subspan(groups_[group].first)) {
      sizes[page] = layout_->groups[group].page_bytes;
    }
  }
}

}  // namespace stretto
