// The device memory that requests take and give back: KV pages, recurrent states, hidden rows.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "stretto/error.h"

namespace stretto {

// Goes back to its pool with the last owner, which must not outlive the pool.
using PoolBuffer = std::shared_ptr<std::byte>;

// The scheduler answers this by evicting or preempting, and tries again.
class CacheFull : public Error {
 public:
  explicit CacheFull(const std::string& message) : Error(ErrorKind::kFailure, message) {}
};

// Takes slabs from the device as they are needed, up to a limit, and cuts each into buffers of one size.
class CachePool {
 public:
  CachePool(Backend& backend, size_t limit_bytes) : backend_(backend), limit_bytes_(limit_bytes) {}
  CachePool(const CachePool&) = delete;
  CachePool& operator=(const CachePool&) = delete;

  // Not initialized. `bytes` is a multiple of 256. Throws CacheFull, at the limit or if the device has no more memory.
  PoolBuffer acquire(size_t bytes);

  // Gives the device back the slabs that are wholly free.
  void release_empty_slabs();

  // The most that one size of buffer can hold in slabs beyond the most that it had in use, when one request has filled
  // the pool and no slab was left from before.
  static size_t slack_bytes(size_t limit_bytes);

  Backend& backend() const { return backend_; }
  size_t limit_bytes() const { return limit_bytes_; }
  size_t used_bytes() const { return used_bytes_; }

 private:
  struct Slab {
    Buffer memory;
    size_t buffers = 0;
    std::vector<std::byte*> free;
  };

  Slab& add_slab(size_t buffer_bytes);
  Buffer allocate(size_t bytes);

  Backend& backend_;
  size_t limit_bytes_;
  size_t slab_bytes_ = 0;
  size_t used_bytes_ = 0;
  std::map<size_t, std::list<Slab>> slabs_;  // By buffer size.
};

// F32 rows that stay on the device between passes. A decoder holds them only to name a row's input or output.
class HiddenRows {
 public:
  HiddenRows() = default;
  HiddenRows(CachePool& pool, int count, int width);

  static size_t bytes(int count, int width);  // What they take from the pool.

  int count() const { return count_; }
  float* row(int index) const;

 private:
  PoolBuffer buffer_;
  int count_ = 0;
  int width_ = 0;
};

}  // namespace stretto
