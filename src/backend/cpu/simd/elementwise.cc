// Kernels over one row.
#include <algorithm>
#include <cmath>
#include <cstring>

// clang-format off
#include "backend/cpu/simd/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/elementwise.cc"
#include <hwy/foreach_target.h>
#include "backend/cpu/simd/vectors.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace stretto::cpu::HWY_NAMESPACE {
namespace {

HWY_FLATTEN void norm(const float* x, int size, const float* weight, float epsilon, const float* residual, float scale,
                      float* out) {
  Floats squares = hn::Zero(kF32);
  for_each_vector(size, [&](int i, int lanes) HWY_ATTR {
    const Floats value = load(x + i, lanes);
    squares = hn::MulAdd(value, value, squares);
  });
  const Floats inverse = splat(1 / std::sqrt(hn::ReduceSum(kF32, squares) / static_cast<float>(size) + epsilon));
  for_each_vector(size, [&](int i, int lanes) HWY_ATTR {
    Floats y = load(x + i, lanes) * inverse;
    if (weight != nullptr) y = y * load(weight + i, lanes);
    if (residual != nullptr) y = y + load(residual + i, lanes);
    store(y * splat(scale), out + i, lanes);
  });
}

HWY_FLATTEN void combine(const float* a, float a_scale, const float* b, float b_scale, int size, float* out) {
  for_each_vector(size, [&](int i, int lanes) HWY_ATTR {
    const Floats first = load(a + i, lanes) * splat(a_scale);
    store(b == nullptr ? first : hn::MulAdd(load(b + i, lanes), splat(b_scale), first), out + i, lanes);
  });
}

HWY_INLINE Floats activate(Activation activation, Floats x) {
  constexpr float kTwiceRootTwoOverPi = 1.59576912F;
  switch (activation) {
    case Activation::kSilu: return x * sigmoid(x);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2 u).
      return x * sigmoid(x * hn::MulAdd(x * x, splat(kTwiceRootTwoOverPi * 0.044715F), splat(kTwiceRootTwoOverPi)));
    case Activation::kSigmoid: return sigmoid(x);
    default: return x;
  }
}

HWY_FLATTEN void gate(const float* x, const float* gates, Activation activation, int size, float* out) {
  for_each_vector(size, [&](int i, int lanes) HWY_ATTR {
    store(load(x + i, lanes) * activate(activation, load(gates + i, lanes)), out + i, lanes);
  });
}

HWY_FLATTEN void rotate(float* head, const float* angles, int pairs, int span) {
  const int half = span / 2;
  for (; pairs > 0; pairs -= half, head += span, angles += span) {
    for_each_vector(std::min(pairs, half), [&](int i, int lanes) HWY_ATTR {
      const Floats low = load(angles + 2 * i, std::min(2 * lanes, kLanes));
      const Floats high = load(angles + 2 * i + kLanes, std::max(2 * lanes - kLanes, 0));
      const Floats cos = hn::ConcatEven(kF32, high, low);
      const Floats sin = hn::ConcatOdd(kF32, high, low);
      const Floats a = load(head + i, lanes);
      const Floats b = load(head + half + i, lanes);
      store(hn::NegMulAdd(b, sin, a * cos), head + i, lanes);
      store(hn::MulAdd(a, sin, b * cos), head + half + i, lanes);
    });
  }
}

// Near 0, where 1 - exp(-2 x) cancels, tanh is its series.
HWY_INLINE Floats tanh(Floats x) {
  const Floats magnitude = hn::Abs(x);
  const Floats small = exp_of_negative(magnitude * splat(-2));
  const Floats far = hn::CopySignToAbs((splat(1) - small) / (splat(1) + small), x);
  const Floats square = x * x;
  Floats series = splat(62.0F / 2835);
  STRETTO_UNROLL
  for (const float term : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F}) series = hn::MulAdd(series, square, splat(term));
  return hn::IfThenElse(magnitude < splat(0.25F), x * series, far);
}

HWY_FLATTEN void soft_cap(float* x, int size, float cap) {
  const Floats inverse = splat(1 / cap);
  for_each_vector(
      size, [&](int i, int lanes) HWY_ATTR { store(splat(cap) * tanh(load(x + i, lanes) * inverse), x + i, lanes); });
}

HWY_FLATTEN float largest(const float* x, int size) {
  Floats result = splat(-INFINITY);
  for_each_vector(size, [&](int i, int lanes) HWY_ATTR { result = hn::Max(load(x + i, lanes, -INFINITY), result); });
  return hn::ReduceMax(kF32, result);
}

HWY_FLATTEN Exponentials exponentiate(const float* x, int size, float largest, float scale, float* out) {
  Floats sum = hn::Zero(kF32);
  Floats weighted_sum = hn::Zero(kF32);
  for_each_vector(size, [&](int i, int lanes) HWY_ATTR {
    const Floats exponent = (load(x + i, lanes, -INFINITY) - splat(largest)) * splat(scale);
    const Floats value = exp_of_negative(exponent);
    sum = sum + value;
    weighted_sum = hn::MulAdd(value, hn::Max(exponent, splat(kMinExponent)), weighted_sum);
    if (out != nullptr) store(value, out + i, lanes);
  });
  return {hn::ReduceSum(kF32, sum), hn::ReduceSum(kF32, weighted_sum)};
}

int find_at_least(const float* x, int first, int size, float threshold) {
  for (; first + kLanes <= size; first += kLanes) {
    const auto found = load(x + first) >= splat(threshold);
    if (!hn::AllFalse(kF32, found)) return first + static_cast<int>(hn::FindKnownFirstTrue(kF32, found));
  }
  while (first < size && !(x[first] >= threshold)) ++first;
  return first;
}

float stream_through(const std::byte* data, size_t bytes, int streams) {
  constexpr int kStepBytes = 256;
  const int ahead_bytes = prefetches_near() ? kNearBytes : 4096;
  const size_t length = bytes / streams;
  Words seen = hn::Zero(kU32);
  for (size_t offset = 0; offset < length; offset += kStepBytes) {
    for (int stream = 0; stream < streams; ++stream) {
      const std::byte* from = data + stream * length + offset;
      STRETTO_UNROLL
      for (int i = 0; i < kStepBytes; i += 4 * kLanes) {
        if (i % kCacheLine == 0) prefetch(from + ahead_bytes + i);
        seen = seen | load_words(from + i);
      }
    }
  }
  return hn::ReduceSum(kF32, hn::BitCast(kF32, seen));
}

}  // namespace

void install_elementwise(Kernels& kernels) {
  kernels.norm = norm;
  kernels.combine = combine;
  kernels.gate = gate;
  kernels.rotate = rotate;
  kernels.soft_cap = soft_cap;
  kernels.largest = largest;
  kernels.exponentiate = exponentiate;
  kernels.find_at_least = find_at_least;
  kernels.stream_through = stream_through;
}

}  // namespace stretto::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
