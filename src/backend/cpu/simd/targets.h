// The instruction sets to compile for. It comes before any header of Highway's.
#pragma once

// Only vectors of a fixed length: the kernels keep arrays of them in registers.
//
// Highway's one Arm target with dot products needs BF16 too, which Graviton 2 and the Raspberry Pi 5 lack. So here
// HWY_NEON stands for NEON with dot products, and kernels.cc offers it only where the processor has them.
#define STRETTO_SIMD_TARGETS (HWY_SSE2 | HWY_AVX2 | HWY_AVX3 | HWY_AVX3_DL | HWY_NEON_WITHOUT_AES | HWY_NEON)

#if defined(STRETTO_ONE_CPU_TARGET)
#define HWY_BASELINE_TARGETS STRETTO_ONE_CPU_TARGET
#define HWY_DISABLED_TARGETS (~STRETTO_ONE_CPU_TARGET)
#elif defined(STRETTO_TWO_CPU_TARGETS) && defined(__x86_64__)
#define HWY_BASELINE_TARGETS HWY_AVX2
#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_AVX3_DL))
#else
#define HWY_DISABLED_TARGETS (~STRETTO_SIMD_TARGETS)
#endif
