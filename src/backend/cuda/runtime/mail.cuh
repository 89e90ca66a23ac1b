// Passes floats from one running block of threads to another, through memory that starts as zeros.
//
// They go with their bits inverted. No addition gives all ones, so a zero has not come yet, and neither side needs a
// fence or a flag. The reader leaves zeros behind.
#pragma once

#include <cstdint>

namespace stretto::cuda {

__device__ __forceinline__ uint4 to_mail(float4 values) {
  const auto bits = [](float value) { return ~__float_as_uint(value + 0.0F); };
  return {bits(values.x), bits(values.y), bits(values.z), bits(values.w)};
}

__device__ __forceinline__ float4 from_mail(uint4 bits) {
  return {__uint_as_float(~bits.x), __uint_as_float(~bits.y), __uint_as_float(~bits.z), __uint_as_float(~bits.w)};
}

// It is 0 until all four have come.
__device__ __forceinline__ uint32_t least_word(uint4 bits) { return min(min(bits.x, bits.y), min(bits.z, bits.w)); }

__device__ __forceinline__ void store_relaxed(float4* to, uint4 bits) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(bits.x), "r"(bits.y), "r"(bits.z),
               "r"(bits.w));
}

__device__ __forceinline__ uint4 load_relaxed(const float4* from) {
  uint4 bits;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(from));
  return bits;
}

}  // namespace stretto::cuda
