// The choices that quantizing on read and quantizing to a folder share, so that both give the same bits.
#pragma once

#include <string_view>

#include "base/weight_view.h"

namespace stretto {

inline constexpr int kAffineGroupSize = 64;

// Throws unless we can quantize to this format.
void check_quantize_target(WeightFormat format);

[[noreturn]] void refuse_requantizing(std::string_view module, std::string_view format);

bool should_quantize(std::string_view module, int cols, WeightFormat format);

// Uses all cores. Each row's result depends on that row alone; the planes are dense, with BF16 scales and biases.
// `module` is for messages.
WeightView quantize_matrix(const WeightView& source, WeightFormat format, std::string_view module);

}  // namespace stretto
