#pragma once

#include <cstddef>
#include <memory>

#include "backend/buffer.h"
#include "backend/rows.h"
#include "base/rounding.h"

namespace stretto::cpu {

inline constexpr int kCacheLine = 64;
inline constexpr size_t kAlignment = 256;

inline float* row_of(const Rows& rows, int index) {
  return reinterpret_cast<float*>(rows.data) + static_cast<size_t>(index) * rows.stride;
}

// Null for absent rows.
inline const float* optional_row(const Rows& rows, int index) { return rows ? row_of(rows, index) : nullptr; }

// Large sizes cost memory only as they are touched, in huge pages where the system offers them.
Buffer allocate_lazily(size_t bytes);

// Working memory that only grows.
class Scratch {
 public:
  // Ends the life of what the last call returned.
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > capacity_) grow(count * sizeof(T));
    return reinterpret_cast<T*>(buffer_.get());
  }

 private:
  void grow(size_t bytes);

  Buffer buffer_;
  size_t capacity_ = 0;
};

// Cuts pieces from shared blocks, so that small ones lie in huge pages too. A block is freed with its last piece.
class Arena {
 public:
  std::shared_ptr<std::byte> take(size_t bytes);

  // Starts the block over, unless a piece of it is still held.
  void rewind();

 private:
  std::shared_ptr<std::byte> block_;
  size_t capacity_ = 0;
  size_t used_ = 0;
};

}  // namespace stretto::cpu
