// The safetensors format: a 64-bit length, a JSON header of that length, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "checkpoint/tensor.h"

namespace stretto {

// The tensors point into `file` and have no owner yet. `name` is for messages.
TensorMap parse_safetensors(std::span<const std::byte> file, std::string_view name);

}  // namespace stretto
