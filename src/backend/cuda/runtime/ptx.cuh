// Instructions that every supported GPU has, or that do nothing where it lacks them.
#pragma once

#include <cstdint>

#include "backend/rows.h"

namespace stretto::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupThreads = 4 * kWarpSize;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

// Lets the next kernel start, up to its `await_inputs`, once every block of this one has said so or ended.
__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until all earlier kernels have ended and their writes are visible. What they wrote must not be read through
// __ldg or a const __restrict__ pointer, whose loads may move above this.
__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// How a kernel with nothing to prefetch begins.
__device__ __forceinline__ void begin_kernel() {
  release_next_kernel();
  await_inputs();
}

// threadIdx.x, for a tight loop. A compiler that is short of registers would rather read that again in every round,
// which is slow; it cannot see through the shuffle. The whole warp must call this.
__device__ __forceinline__ unsigned held_thread_index() {
  return __shfl_sync(kAllLanes, threadIdx.x, threadIdx.x % kWarpSize);
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ int dynamic_shared_bytes() {
  int bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return bytes;
}

// Starts to copy 16 bytes to shared memory: the first `bytes` from `from`, and then zeros.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// The same for all 16 bytes. A count of bytes costs several instructions, which would hold up a lone copying warp.
__device__ __forceinline__ void copy_piece(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// The same for 4 bytes.
__device__ __forceinline__ void copy_word_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// What L2 should do with the lines of a copy.
__device__ __forceinline__ uint64_t cache_policy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// Reads 16 bytes past L1, and stays where it is written, so that it can be asked for long before it is used.
__device__ __forceinline__ uint4 load_global(const void* from, uint64_t policy) {
  uint4 words;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from), "l"(policy)
               : "memory");
  return words;
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Asks for the 128-byte line at `address`. It may come before `await_inputs`, since L2 never goes stale.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ uint4 load_shared(uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

__device__ __forceinline__ uint32_t load_shared_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

__device__ __forceinline__ void store_shared(uint32_t address, uint4 words) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x), "r"(words.y), "r"(words.z),
               "r"(words.w)
               : "memory");
}

// The same for four of the tensor cores' sums.
__device__ __forceinline__ void load_shared(uint32_t address, float (&sums)[4]) {
  const uint4 words = load_shared(address);
  sums[0] = __uint_as_float(words.x), sums[1] = __uint_as_float(words.y);
  sums[2] = __uint_as_float(words.z), sums[3] = __uint_as_float(words.w);
}

__device__ __forceinline__ void store_shared(uint32_t address, const float (&sums)[4]) {
  store_shared(address, uint4{__float_as_uint(sums[0]), __float_as_uint(sums[1]), __float_as_uint(sums[2]),
                              __float_as_uint(sums[3])});
}

// Four 8 x 8 matrices of 16-bit values; lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// sum[16, 8] += a[16, 16] . b[16, 8], with BF16 operands.
__device__ __forceinline__ void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// BF16 values travel as their bits, two to a word with the first in the low half.
__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ uint16_t to_bf16(float value) { return static_cast<uint16_t>(pack_bf16(value, 0)); }
__device__ __forceinline__ float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000); }

__device__ __forceinline__ uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ __forceinline__ uint32_t multiply_bf16(uint32_t a, uint32_t b) { return fma_bf16(a, b, 0x80008000); }

inline constexpr float kLargestE4m3 = 448;
inline constexpr int kE4m3Exponent = 120;

// The first or second pair of the four FP8 codes in `codes`, as BF16 values that are 2^kE4m3Exponent times too small.
__device__ __forceinline__ uint32_t spread_e4m3(uint32_t codes, int pair) {
  uint32_t extended;  // Each byte's sign fills the byte above it.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "r"(pair == 0 ? 0x9180 : 0xB3A2));
  return extended << 4 & 0x87F087F0;
}

// Within two units in the last place; exactly 1 at 0, and 0 below -126.
__device__ __forceinline__ float exp2_fast(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Within one unit in the last place, and 0 beyond 2^126.
__device__ __forceinline__ float inverse_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Every lane gets the same bits.
__device__ __forceinline__ float warp_sum(float value) {
  for (int step = kWarpSize / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

__device__ __forceinline__ float warp_max(float value) {
  for (int step = kWarpSize / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

template <class T>
__device__ __forceinline__ T* row_of(const Rows& rows, int row) {
  return reinterpret_cast<T*>(rows.data) + static_cast<int64_t>(row) * rows.stride;
}

// One value of either element type.
__device__ __forceinline__ float load_element(const Rows& rows, int row, int column) {
  return rows.element == Element::kF32 ? row_of<float>(rows, row)[column]
                                       : low_bf16(row_of<uint16_t>(rows, row)[column]);
}

__device__ __forceinline__ void store_element(const Rows& rows, int row, int column, float value) {
  if (rows.element == Element::kF32) {
    row_of<float>(rows, row)[column] = value;
  } else {
    row_of<uint16_t>(rows, row)[column] = to_bf16(value);
  }
}

}  // namespace stretto::cuda
