#pragma once

#include <vector>

#include "base/weight_view.h"
#include "checkpoint/adapter/adapter_file.h"

namespace stretto {

// `base` with the update applied, in memory of its own. `count` is the number of matrices in a stack, and else 1. A
// base without contents, as in a dry run, gives only the result's shape and format.
WeightView merge_lora(const WeightView& base, int count, const LoraUpdate& update);

// The values of one of the adapter's tensors.
std::vector<float> read_floats(const Tensor& tensor);

}  // namespace stretto
