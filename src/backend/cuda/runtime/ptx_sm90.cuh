// Instructions of sm_90a: bulk copies and wgmma.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "backend/cuda/runtime/barriers.cuh"

namespace stretto::cuda {

// True in one lane of a converged warp. Unlike a test of the lane's number, the compiler knows that it is only one.
__device__ __forceinline__ bool elect_lane() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// Shows this thread's writes to shared memory, new barriers included, to the copy engine and wgmma.
__device__ __forceinline__ void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Arrives, and holds the phase open until copies have brought `bytes`.
__device__ __forceinline__ void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ void copy_bulk(uint32_t to, const void* from, int bytes, uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// The same copy into both blocks of a cluster of two, each of which has the barrier at the same address.
__device__ __forceinline__ void multicast_bulk(uint32_t to, const void* from, int bytes, uint32_t barrier,
                                               uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4, %5;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "h"(uint16_t{0b11}), "l"(policy)
      : "memory");
}

// The address at which block `rank` of the cluster has what this block has at `address`.
__device__ __forceinline__ uint32_t address_in_block(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Arrives at a barrier of any block of the cluster.
__device__ __forceinline__ void arrive_in_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Starts to write 16 bytes in another block of the cluster. They count toward that block's `barrier`, as a copy's do.
__device__ __forceinline__ void store_in_cluster(uint32_t to, const float (&values)[4], uint32_t barrier) {
#if __CUDACC_VER_MAJOR__ * 10 + __CUDACC_VER_MINOR__ > 120
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
      : "memory");
#else
  // CUDA 12.0 lacks that instruction, so the thread waits for its store and counts the bytes itself.
  asm volatile(
      "st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};"
      "fence.acq_rel.cluster;"
      "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%5], 16;" ::"r"(to),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
      : "memory");
#endif
}

// A barrier for all threads of a cluster that have not ended. It shows them each other's new barriers, and orders no
// other memory.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
}

__device__ __forceinline__ void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the map's box from (row, column); what lies outside the tensor arrives as zeros.
__device__ __forceinline__ void copy_box(uint32_t to, const CUtensorMap& map, int row, int column, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

// The same copy into both blocks of a cluster of two.
__device__ __forceinline__ void multicast_box(uint32_t to, const CUtensorMap& map, int row, int column,
                                              uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(uint16_t{0b11})
      : "memory");
}

// Describes to wgmma 16 columns of swizzled rows of 128 bytes. Groups of eight rows lie `group_bytes` apart.
__device__ __forceinline__ uint64_t describe_operand(uint32_t address, int step, uint64_t group_bytes = 1024) {
  const uint64_t layout = 1ULL << 62 | (group_bytes >> 4) << 32;
  constexpr uint32_t kWithinBlock = 0x3FFFF;  // In a cluster, the upper bits of an address hold the block's rank.
  return layout | (((address & kWithinBlock) >> 4) + 2 * step);
}

// The same rows as a transposed operand: 16 of them, whose 64 columns are the outer dimension. The next 64 columns lie
// `panel_bytes` further on.
__device__ __forceinline__ uint64_t describe_transposed(uint32_t address, int step, int group_bytes = 1024,
                                                        int panel_bytes = 64 * 128) {
  return describe_operand(address + step * 2 * group_bytes, 0, group_bytes) | (panel_bytes >> 4) << 16;
}

// Keeps the compiler from moving its own uses of the sums across this point.
template <int kRuns>
__device__ __forceinline__ void pin(float (&sums)[kRuns][4]) {
#pragma unroll
  for (int j = 0; j < kRuns; ++j) {
    asm volatile("" : "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])::"memory");
  }
}

// The same for operands: they are all computed before the first wgmma starts.
template <int kSteps>
__device__ __forceinline__ void pin(uint32_t (&operands)[kSteps][4]) {
#pragma unroll
  for (uint32_t(&step)[4] : operands) asm volatile("" : "+r"(step[0]), "+r"(step[1]), "+r"(step[2]), "+r"(step[3]));
}

__device__ __forceinline__ void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending of this warp's committed groups are unfinished.
template <int kPending = 0>
__device__ __forceinline__ void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// A warpgroup gives up registers, or takes those that others gave up, so that each of its threads has kRegisters.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// wgmma(sums, a, b) starts sums[64, N] += a[64, 16] . b[N, 16]^T in BF16, with `a` described or in registers, and
// wgmma_fp8 does the same for 32 columns of FP8. Without kAdd the sums start from zero. Inline PTX needs every register
// spelled out.
// clang-format off
#define STRETTO_NAMES_8 "%0, %1, %2, %3"
#define STRETTO_NAMES_16 STRETTO_NAMES_8 ", %4, %5, %6, %7"
#define STRETTO_NAMES_32 STRETTO_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define STRETTO_NAMES_64 STRETTO_NAMES_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define STRETTO_NAMES_72 STRETTO_NAMES_64 ", %32, %33, %34, %35"
#define STRETTO_NAMES_88 STRETTO_NAMES_72 ", %36, %37, %38, %39, %40, %41, %42, %43"
#define STRETTO_NAMES_96 STRETTO_NAMES_88 ", %44, %45, %46, %47"
#define STRETTO_NAMES_112 STRETTO_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define STRETTO_NAMES_128 STRETTO_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define STRETTO_NAMES_136 STRETTO_NAMES_128 ", %64, %65, %66, %67"
#define STRETTO_NAMES_160 STRETTO_NAMES_136 ", %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define STRETTO_NAMES_176 STRETTO_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define STRETTO_NAMES_192 STRETTO_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define STRETTO_NAMES_208 STRETTO_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define STRETTO_NAMES_224 STRETTO_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define STRETTO_NAMES_256 STRETTO_NAMES_224 \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define STRETTO_SUMS_8(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
#define STRETTO_SUMS_16(j) STRETTO_SUMS_8(j), STRETTO_SUMS_8(j + 1)
#define STRETTO_SUMS_32(j) STRETTO_SUMS_16(j), STRETTO_SUMS_16(j + 2)
#define STRETTO_SUMS_64(j) STRETTO_SUMS_32(j), STRETTO_SUMS_32(j + 4)
#define STRETTO_SUMS_72(j) STRETTO_SUMS_64(j), STRETTO_SUMS_8(j + 8)
#define STRETTO_SUMS_88(j) STRETTO_SUMS_72(j), STRETTO_SUMS_16(j + 9)
#define STRETTO_SUMS_96(j) STRETTO_SUMS_64(j), STRETTO_SUMS_32(j + 8)
#define STRETTO_SUMS_112(j) STRETTO_SUMS_96(j), STRETTO_SUMS_16(j + 12)
#define STRETTO_SUMS_128(j) STRETTO_SUMS_64(j), STRETTO_SUMS_64(j + 8)
#define STRETTO_SUMS_136(j) STRETTO_SUMS_128(j), STRETTO_SUMS_8(j + 16)
#define STRETTO_SUMS_160(j) STRETTO_SUMS_128(j), STRETTO_SUMS_32(j + 16)
#define STRETTO_SUMS_176(j) STRETTO_SUMS_160(j), STRETTO_SUMS_16(j + 20)
#define STRETTO_SUMS_192(j) STRETTO_SUMS_128(j), STRETTO_SUMS_64(j + 16)
#define STRETTO_SUMS_208(j) STRETTO_SUMS_192(j), STRETTO_SUMS_16(j + 24)
#define STRETTO_SUMS_224(j) STRETTO_SUMS_192(j), STRETTO_SUMS_32(j + 24)
#define STRETTO_SUMS_256(j) STRETTO_SUMS_128(j), STRETTO_SUMS_128(j + 16)
#define STRETTO_WGMMA(N, B, ADD, DESCRIBED_A, REGISTER_A)                                                       \
  template <bool kAdd = true>                                                                                   \
  __device__ __forceinline__ void wgmma(float (&sums)[N / 8][4], uint64_t a, uint64_t b) {                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" STRETTO_NAMES_##N "}, "           \
                 DESCRIBED_A ", " B ", " ADD ", 1, 1, 0, 0;"                                                    \
                 : STRETTO_SUMS_##N(0) : "l"(b), "n"(int{kAdd}), "l"(a));                                       \
  }                                                                                                             \
  template <bool kAdd = true>                                                                                   \
  __device__ __forceinline__ void wgmma(float (&sums)[N / 8][4], const uint32_t (&a)[4], uint64_t b) {          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" STRETTO_NAMES_##N "}, {"          \
                 REGISTER_A "}, " B ", " ADD ", 1, 1, 0;"                                                       \
                 : STRETTO_SUMS_##N(0) : "l"(b), "n"(int{kAdd}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));   \
  }                                                                                                             \
  template <bool kAdd = true>                                                                                   \
  __device__ __forceinline__ void wgmma_fp8(float (&sums)[N / 8][4], const uint32_t (&a)[4], uint64_t b) {      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" STRETTO_NAMES_##N "}, {"          \
                 REGISTER_A "}, " B ", " ADD ", 1, 1;"                                                          \
                 : STRETTO_SUMS_##N(0) : "l"(b), "n"(int{kAdd}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));   \
  }
STRETTO_WGMMA(8, "%4", "%5", "%6", "%6, %7, %8, %9")
STRETTO_WGMMA(16, "%8", "%9", "%10", "%10, %11, %12, %13")
STRETTO_WGMMA(32, "%16", "%17", "%18", "%18, %19, %20, %21")
STRETTO_WGMMA(64, "%32", "%33", "%34", "%34, %35, %36, %37")
STRETTO_WGMMA(72, "%36", "%37", "%38", "%38, %39, %40, %41")
STRETTO_WGMMA(88, "%44", "%45", "%46", "%46, %47, %48, %49")
STRETTO_WGMMA(96, "%48", "%49", "%50", "%50, %51, %52, %53")
STRETTO_WGMMA(112, "%56", "%57", "%58", "%58, %59, %60, %61")
STRETTO_WGMMA(128, "%64", "%65", "%66", "%66, %67, %68, %69")
STRETTO_WGMMA(136, "%68", "%69", "%70", "%70, %71, %72, %73")
STRETTO_WGMMA(160, "%80", "%81", "%82", "%82, %83, %84, %85")
STRETTO_WGMMA(176, "%88", "%89", "%90", "%90, %91, %92, %93")
STRETTO_WGMMA(192, "%96", "%97", "%98", "%98, %99, %100, %101")
STRETTO_WGMMA(208, "%104", "%105", "%106", "%106, %107, %108, %109")
STRETTO_WGMMA(224, "%112", "%113", "%114", "%114, %115, %116, %117")
STRETTO_WGMMA(256, "%128", "%129", "%130", "%130, %131, %132, %133")
// clang-format on

}  // namespace stretto::cuda
