#pragma once

#include <cstdint>
#include <memory>

#include "checkpoint/weights.h"

namespace stretto {

// Supplies any tensor at once, for timing a model at full size without its files. Matrices are about N(0, 0.02), in
// `format` where their width allows and else in BF16; `floats` are near 1 and `integers` count up from 0.
std::unique_ptr<Weights> make_random_weights(WeightFormat format, uint64_t seed);

}  // namespace stretto
