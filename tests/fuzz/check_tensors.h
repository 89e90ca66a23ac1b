#pragma once

#include <cstdlib>
#include <span>

#include "checkpoint/tensor.h"

namespace stretto {

// Aborts unless each tensor has the size that its shape implies, and lies in `file` or in memory of its own.
inline void check_tensors(const TensorMap& tensors, std::span<const std::byte> file) {
  for (const auto& [_, tensor] : tensors) {
    if (tensor_bytes(tensor.type, tensor.shape) != tensor.bytes.size()) std::abort();
    if (tensor.owner || tensor.bytes.empty()) continue;
    if (&tensor.bytes.front() < &file.front() || &tensor.bytes.back() > &file.back()) std::abort();
  }
}

}  // namespace stretto
