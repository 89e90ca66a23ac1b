// What all kernels share. Highway includes this once for each target, so its guard toggles.
#if defined(STRETTO_SIMD_VECTORS) == defined(HWY_TARGET_TOGGLE)
#ifdef STRETTO_SIMD_VECTORS
#undef STRETTO_SIMD_VECTORS
#else
#define STRETTO_SIMD_VECTORS
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "backend/cpu/kernels.h"

// Loops over an array of vectors must vanish for the array to live in registers.
#define STRETTO_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace stretto::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<int32_t> kI32;
inline constexpr hn::ScalableTag<uint32_t> kU32;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
using Words = hn::Vec<hn::ScalableTag<uint32_t>>;

inline constexpr int kLanes = hn::MaxLanes(kF32);
inline constexpr int kPanel = 2 * kLanes;
inline constexpr int kAccumulators = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 24 : 12;  // Of 32 or 16 registers.
inline constexpr int kTileRows = kAccumulators / 2;
static_assert(kTileRows <= kMaxTileRows && kPanel <= HeadLayout::kMaxPanel);

// Rows cut into register tiles of nearly equal height.
struct RowTiles {
  int rows;
  int count = ceil_div(rows, kTileRows);

  int first_row(int tile) const { return tile * rows / count; }
  int height(int tile) const { return first_row(tile + 1) - first_row(tile); }
  int tile_of(int row) const { return ((row + 1) * count - 1) / rows; }
};

// Calls Kernel::run<height>(arguments...).
template <class Kernel, int Height = kTileRows, class... Arguments>
HWY_INLINE void run_tile(int height, const Arguments&... arguments) {
  if (height == Height) {
    Kernel::template run<Height>(arguments...);
  } else if constexpr (Height > 1) {
    run_tile<Kernel, Height - 1>(height, arguments...);
  }
}

// A row's last vector may be partial. It takes the same instructions as the others.
template <class Body>
HWY_INLINE void for_each_vector(int size, const Body& body) {
  int index = 0;
  for (; index + kLanes <= size; index += kLanes) body(index, kLanes);
  if (index < size) body(index, size - index);
}

HWY_INLINE Floats splat(float value) { return hn::Set(kF32, value); }

HWY_INLINE Floats load(const float* from, int lanes = kLanes, float missing = 0) {
  return lanes == kLanes ? hn::LoadU(kF32, from) : hn::LoadNOr(splat(missing), kF32, from, lanes);
}

HWY_INLINE void store(Floats value, float* to, int lanes = kLanes) {
  lanes == kLanes ? hn::StoreU(value, kF32, to) : hn::StoreN(value, kF32, to, lanes);
}

HWY_INLINE Words load_words(const std::byte* from) { return hn::LoadU(kU32, reinterpret_cast<const uint32_t*>(from)); }

// Into the second-level cache.
HWY_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Memory that is read once and in order, with little arithmetic on it, comes faster if it is prefetched only this far
// ahead, which leaves the distant lines to the hardware's own prefetcher. The gain is 4 to 10% on Zen 3 and 15 to 40%
// on Zen 4. It has not been measured on other processors with AVX-512, or on Arm.
inline constexpr int kNearBytes = HWY_TARGET == HWY_AVX2 ? 1024 : 512;

HWY_INLINE bool prefetches_near() {
#if HWY_ARCH_X86
  return HWY_TARGET == HWY_AVX2 || __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Below this, exp is 0, which keeps slow subnormal numbers out of later matmuls.
inline constexpr float kMinExponent = -70;

// exp(x) for x <= 0, to about 2 units in the last place.
HWY_INLINE Floats exp_of_negative(Floats x) {
  constexpr float kRoundingShift = 0x1.8p23F + 127;  // Leaves the biased exponent in the low bits.
  const Floats shifted = hn::MulAdd(x, splat(1.44269504F), splat(kRoundingShift));
  const Floats power = shifted - splat(kRoundingShift);
  const Floats rest = hn::MulAdd(power, splat(2.12194440e-4F), hn::MulAdd(power, splat(-0.693359375F), x));
  Floats series = splat(1.0F / 5040);
  STRETTO_UNROLL
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, rest, splat(term));
  }
  const Floats two_to_power = hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, shifted)));
  return hn::IfThenZeroElse(x < splat(kMinExponent), series * two_to_power);
}

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_of_negative(hn::Neg(hn::Abs(x)));
  return hn::IfNegativeThenElse(x, small, splat(1)) / (splat(1) + small);
}

// A square of kLanes vectors.
#if HWY_TARGET == HWY_AVX2
// Shuffles between the halves of a register are slow here, so each half's squares are transposed first.
HWY_INLINE void transpose(Words (&rows)[kLanes]) {
  STRETTO_UNROLL
  for (int round = 0; round < 2; ++round) {
    Words shuffled[kLanes];
    STRETTO_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      const int first = i / 2 * 4 + i % 2;
      shuffled[2 * i] = hn::InterleaveLower(kU32, rows[first], rows[first + 2]);
      shuffled[2 * i + 1] = hn::InterleaveUpper(kU32, rows[first], rows[first + 2]);
    }
    STRETTO_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = shuffled[i];
  }
  STRETTO_UNROLL
  for (int i = 0; i < kLanes / 2; ++i) {
    const Words upper = hn::ConcatUpperUpper(kU32, rows[i + 4], rows[i]);
    rows[i] = hn::ConcatLowerLower(kU32, rows[i + 4], rows[i]);
    rows[i + 4] = upper;
  }
}
#else
HWY_INLINE void transpose(Words (&rows)[kLanes]) {
  STRETTO_UNROLL
  for (int round = 0; round < static_cast<int>(hwy::CeilLog2(kLanes)); ++round) {
    Words shuffled[kLanes];
    STRETTO_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      shuffled[2 * i] = hn::InterleaveWholeLower(kU32, rows[i], rows[i + kLanes / 2]);
      shuffled[2 * i + 1] = hn::InterleaveWholeUpper(kU32, rows[i], rows[i + kLanes / 2]);
    }
    STRETTO_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = shuffled[i];
  }
}
#endif

}  // namespace stretto::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
