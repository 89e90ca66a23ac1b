// The device memory that requests take and give back: KV pages, recurrent states, hidden rows.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "stretto/error.h"

namespace stretto {

// Goes back to its pool with the last owner, which must not outlive the pool.
using Block = std::shared_ptr<std::byte>;

// The scheduler answers this by evicting or preempting, and tries again.
class OutOfBlocks : public Error {
 public:
  explicit OutOfBlocks(size_t limit_bytes);
};

// Takes slabs from the device as they are needed, up to a limit, and cuts each into blocks of one size.
class BlockPool {
 public:
  BlockPool(Backend& backend, size_t limit_bytes) : backend_(backend), limit_bytes_(limit_bytes) {}
  BlockPool(const BlockPool&) = delete;
  BlockPool& operator=(const BlockPool&) = delete;

  // Not initialized. `bytes` is a multiple of 256. Throws OutOfBlocks.
  Block acquire(size_t bytes);

  Backend& backend() const { return backend_; }
  size_t limit_bytes() const { return limit_bytes_; }
  size_t used_bytes() const { return used_bytes_; }

 private:
  struct Slab {
    Buffer memory;
    size_t blocks = 0;
    std::vector<std::byte*> free;
  };

  Slab& add_slab(size_t block_bytes);
  void release_empty_slabs();

  Backend& backend_;
  size_t limit_bytes_;
  size_t slab_bytes_ = 0;
  size_t used_bytes_ = 0;
  std::map<size_t, std::list<Slab>> slabs_;  // By block size.
};

// F32 rows that stay on the device between passes. A decoder holds them only to name a row's input or output.
class HiddenRows {
 public:
  HiddenRows() = default;
  HiddenRows(BlockPool& pool, int count, int width);

  int count() const { return count_; }
  float* row(int index) const;

 private:
  Block block_;
  int count_ = 0;
  int width_ = 0;
};

}  // namespace stretto
