// The instruction sets to compile for. It comes before any header of Highway's.
#pragma once

// Only vectors of a fixed length: the kernels keep arrays of them in registers.
#if defined(STRETTO_TWO_CPU_TARGETS) && defined(__x86_64__)
#define HWY_BASELINE_TARGETS HWY_AVX2
#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_AVX3_DL))
#else
#define HWY_DISABLED_TARGETS (~(HWY_SSE2 | HWY_AVX2 | HWY_AVX3 | HWY_AVX3_DL | HWY_NEON_WITHOUT_AES | HWY_NEON_BF16))
#endif
