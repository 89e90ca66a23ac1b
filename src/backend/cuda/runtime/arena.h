#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <vector>

#include "backend/buffer.h"

namespace stretto::cuda {

// A stack of device memory that grows without moving what it has handed out. Once it has seen its largest pass, equal
// requests get equal addresses, which lets a pass replay a graph.
class Arena {
 public:
  struct Block {
    std::byte* device = nullptr;
    std::byte* host = nullptr;  // If mirrored.
  };

  // A mirrored arena has pinned host memory beside its device memory.
  Arena(size_t capacity, bool mirrored);

  Block take(size_t bytes);  // Aligned to 256 bytes.
  size_t top() const { return top_; }
  void rewind(size_t top) { top_ = top; }

  void upload(cudaStream_t stream);  // Copies the mirror of what has been taken since the last call.
  void reset() noexcept;             // Frees everything; the device must be idle.

 private:
  // Holds the offsets from `first` up to the next chunk's. The last chunk is large enough for them all.
  struct Chunk {
    Buffer device;
    Buffer host;
    size_t first = 0;
  };

  void grow(size_t capacity);

  std::vector<Chunk> chunks_;
  size_t capacity_ = 0;
  size_t top_ = 0;
  size_t uploaded_ = 0;
  bool mirrored_;
};

}  // namespace stretto::cuda
