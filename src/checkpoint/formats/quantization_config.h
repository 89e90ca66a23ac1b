#pragma once

#include <string_view>

#include "checkpoint/config.h"

namespace stretto {

struct AffineLayout {
  int bits = 0;
  int group_size = 0;
};

// What config.json says about quantized weights. FP8 and NVFP4 tensors describe themselves, so for those it only
// rules out what we cannot read.
class QuantizationConfig {
 public:
  // Throws, naming the method, if it is not supported.
  explicit QuantizationConfig(const Config& config);

  // The layout of a module that has MLX's `scales`.
  AffineLayout affine(std::string_view module) const;

 private:
  Config mlx_;
};

}  // namespace stretto
