#pragma once

#include <numbers>

#include "backend/cuda/runtime/ptx.cuh"
#include "backend/ops.h"

namespace stretto::cuda {

// Every activation is (a * x + b) / (1 + 2^(a cubic of x)), which needs no branch or choice when it is unrolled over a
// whole tile. tanh-GELU is x * sigmoid(a cubic of x).
class Activator {
 public:
  __device__ explicit Activator(Activation activation) {
    constexpr float kGeluLinear = 1.5957691216F;  // 2 * sqrt(2 / pi).
    constexpr float kMinusLog2e = -std::numbers::log2e_v<float>;
    const bool gelu = activation == Activation::kGeluTanh;
    const bool identity = activation == Activation::kIdentity;
    cubic_ = gelu ? kMinusLog2e * kGeluLinear * 0.044715F : 0;
    linear_ = gelu ? kMinusLog2e * kGeluLinear : identity ? 0 : kMinusLog2e;
    constant_ = identity ? -1000 : 0;
    b_ = activation == Activation::kSigmoid ? 1 : 0;
    a_ = 1 - b_;
  }

  __device__ float operator()(float x) const {
    return fmaf(a_, x, b_) * inverse_fast(1 + exp2_fast(fmaf(x, fmaf(cubic_ * x, x, linear_), constant_)));
  }

 private:
  float cubic_;
  float linear_;
  float constant_;
  float a_;
  float b_;
};

__device__ __forceinline__ float activate(Activation activation, float x) { return Activator(activation)(x); }

}  // namespace stretto::cuda
