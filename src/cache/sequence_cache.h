// What one model remembers of one sequence.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "cache/cache_pool.h"

namespace stretto {

// Layers that see the same positions share pages.
struct PageGroup {
  AttentionShape shape;
  int layers = 0;
  size_t page_bytes = 0;
  int window = 0;  // 0 sees everything.

  // The first page that the row after `length` positions can see.
  int first_visible_page(int length) const { return window == 0 ? 0 : std::max(0, length - window) / kPageSlots; }
};

struct CacheLayout {
  std::vector<PageGroup> groups;
  size_t state_bytes = 0;  // Of the recurrent layers.

  // Whether a cache can be cut back to any earlier length.
  bool keeps_everything() const;

  // What a sequence of this length holds between passes.
  size_t bytes(int length) const;

  // The most that it holds on its way there, in passes of up to `rows` rows.
  size_t peak_bytes(int length, int rows) const;
};

// Pages indexed by position. Slots below `length` are committed and the others are scratch, so rolling a draft back is
// just not committing it.
class SequenceCache {
 public:
  SequenceCache(const CacheLayout& layout, CachePool& pool);

  int length() const { return length_; }
  void commit(int rows) { length_ += rows; }

  // Before committing a path through a draft tree: brings the KV of scratch slots length + path[i], which ascend, to
  // slots length + i.
  void gather_path(std::span<const int> path);

  // Makes sure that slots below `slots` have pages. Throws CacheFull.
  void reserve(int slots);

  // Frees the pages that have slid out of their window.
  void trim();

  std::span<std::byte* const> page_table(int group) const { return groups_[group].table; }

  // The recurrent state lags `length` by the rows that were run as drafts and then committed.
  std::byte* state() const { return state_.get(); }
  int state_length() const { return state_length_; }
  void set_state_length(int length) { state_length_ = length; }

  // For the prefix cache, which shares whole pages below `length`. Nobody writes those again.

  const CacheLayout& layout() const { return *layout_; }
  const PoolBuffer& page(int group, int index) const { return groups_[group].buffers[index]; }  // Null once trimmed.

  // A recurrent state changes in place, so it is copied. Throws CacheFull.
  PoolBuffer copy_state() const { return copy_of(state_); }

  // A cache of the same layout that holds `length` positions, a whole number of pages. It asks for the pages that are
  // still visible from there, and copies `state`. Throws CacheFull.
  SequenceCache restored(int length, const std::function<PoolBuffer(int group, int index)>& page,
                         const PoolBuffer& state) const;

 private:
  struct Pages {
    std::vector<PoolBuffer> buffers;
    std::vector<std::byte*> table;  // The same addresses; both are null below `first`.
    int first = 0;
  };

  PoolBuffer copy_of(const PoolBuffer& state) const;

  const CacheLayout* layout_;
  CachePool* pool_;
  std::vector<Pages> groups_;
  PoolBuffer state_;
  int length_ = 0;
  int state_length_ = 0;
};

}  // namespace stretto
