#pragma once

#include "backend/ops.h"

namespace stretto::cuda {

// One formula with no branch, since it is unrolled over a whole tile: tanh-GELU is x * sigmoid(a cubic of x).
__device__ __forceinline__ float activate(Activation activation, float x) {
  constexpr float kGeluLinear = 1.5957691216F;  // 2 * sqrt(2 / pi).
  constexpr float kGeluCubic = kGeluLinear * 0.044715F;
  const float argument = activation == Activation::kGeluTanh ? x * fmaf(kGeluCubic * x, x, kGeluLinear) : x;
  const float value = __fdividef(activation == Activation::kSigmoid ? 1.0F : x, 1.0F + __expf(-argument));
  return activation == Activation::kIdentity ? x : value;
}

}  // namespace stretto::cuda
