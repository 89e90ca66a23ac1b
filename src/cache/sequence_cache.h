// What one model remembers of one sequence.
#pragma once

#include <cstddef>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/cache_pool.h"

namespace stretto {

// Layers that see the same keys share pages.
struct PageGroup {
  AttentionShape shape;
  int layers = 0;
  size_t page_bytes = 0;
  int window = 0;  // 0 sees everything.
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

  // Before committing a path through a draft tree: brings the keys of scratch slots length + path[i], which ascend, to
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

  // The longest length up to `limit` that `fork` takes: a whole number of pages whose keys and state are still here.
  int forkable_length(int limit) const;

  // A cache of the first `length` positions. It shares their pages, which nobody writes again, and copies the state.
  SequenceCache fork(int length) const;

  // Adds the size of each buffer that it holds, by address, so that shared pages count once.
  void list_buffers(std::unordered_map<const std::byte*, size_t>& sizes) const;

 private:
  struct Pages {
    std::vector<PoolBuffer> buffers;
    std::vector<std::byte*> table;  // The same addresses; both are null below `first`.
    int first = 0;
  };

  const CacheLayout* layout_;
  CachePool* pool_;
  std::vector<Pages> groups_;
  PoolBuffer state_;
  int length_ = 0;
  int state_length_ = 0;
};

}  // namespace stretto
