// What torch.save writes for a state dict: a zip archive of a pickle and one entry per storage.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "checkpoint/tensor.h"

namespace stretto {

// Tensors without an owner point into `file`. Anything but a dictionary of tensors is refused, and no code runs.
// `name` is for messages.
TensorMap parse_torch_archive(std::span<const std::byte> file, std::string_view name);

}  // namespace stretto
