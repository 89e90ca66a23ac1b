// The loops around a matmul's register tiles, and the decoding of small floats. The guard toggles for each target.
#if defined(STRETTO_SIMD_STRIP_WALK) == defined(HWY_TARGET_TOGGLE)
#ifdef STRETTO_SIMD_STRIP_WALK
#undef STRETTO_SIMD_STRIP_WALK
#else
#define STRETTO_SIMD_STRIP_WALK
#endif

#include "backend/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace stretto::cpu::HWY_NAMESPACE {

// So many bytes of weights stay in the first-level cache while every tile of rows passes over them.
inline constexpr int kChunkBytes = 24 << 10;

// E4M3 is decoded by moving its fields to those of F16, which leaves it this much too small.
inline constexpr float kE4m3Deficit = 256;

// One vector of numbers from plane[index].
HWY_INLINE Floats load_as_floats(FloatType type, const std::byte* plane, int index) {
  const hn::Rebind<hwy::float16_t, decltype(kF32)> halves;
  const hn::Rebind<int16_t, decltype(kF32)> shorts;
  const hn::Rebind<int8_t, decltype(kF32)> bytes;
  const auto* as_shorts = reinterpret_cast<const int16_t*>(plane) + index;
  switch (type) {
    case FloatType::kBf16:
      return hn::BitCast(kF32, hn::ShiftLeft<16>(hn::PromoteTo(kI32, hn::LoadU(shorts, as_shorts))));
    case FloatType::kF16: return hn::PromoteTo(kF32, hn::BitCast(halves, hn::LoadU(shorts, as_shorts)));
    case FloatType::kE4m3: {
      const auto codes = hn::PromoteTo(shorts, hn::LoadU(bytes, reinterpret_cast<const int8_t*>(plane) + index));
      return hn::PromoteTo(kF32, hn::BitCast(halves, hn::ShiftLeft<7>(codes) & hn::Set(shorts, ~0x4000)));
    }
    default: return load(reinterpret_cast<const float*>(plane) + index);
  }
}

// The vectors across a tile, each of which takes so many registers: as many as fit, to keep a low tile's sums
// independent.
constexpr int tile_vectors(int registers) {
  int vectors = std::min(kStripOutputs / kLanes, 8);
  while (registers * vectors > kAccumulators + 4) vectors /= 2;
  return vectors;
}

// Row `row`'s first run in a packed input, and the distance to its next.
template <class Run>
struct RowRuns {
  Run* first;
  int stride;

  RowRuns(std::byte* input, int runs, int row, int rows) {
    const RowTiles tiles{rows};
    const int tile = tiles.tile_of(row);
    first = reinterpret_cast<Run*>(input) + static_cast<size_t>(tiles.first_row(tile)) * (runs - 1) + row;
    stride = tiles.height(tile);
  }
  Run& operator[](int run) const { return first[run * stride]; }
};

// One tile of rows against some blocks of a strip.
template <class Run>
struct TileWork {
  const std::byte* weights;
  int blocks;
  const Run* input;
  float* sums;   // [height, kStripOutputs].
  bool resumed;  // Whether `sums` has earlier blocks' results.

  // Tiles share the fetching of the next chunk, so that memory stays busy while all of them compute.
  const std::byte* ahead;
  int ahead_bytes;
};

struct StripInput {
  const std::byte* data;
  int rows;
  int runs_per_block = 1;
};

// A kernel may replace these.
struct TileDefaults {
  static constexpr int kMaxHeight = kTileRows;

  static int chunk_blocks(int block_bytes) { return std::max(1, kChunkBytes / block_bytes); }
  static const std::byte* prepare_chunk(const std::byte* weights, int /*blocks*/) { return weights; }
};

// Runs a kernel for every tile of rows over one chunk, which starts at block `first` of the strip's `blocks`.
template <class Kernel, class Run, class... Extra>
void walk_rows(TileWork<Run> work, const StripInput& input, int first, int blocks, float* sums, const Extra&... extra) {
  const RowTiles tiles{input.rows};
  work.ahead_bytes = ceil_div(work.ahead_bytes, tiles.count);
  for (int tile = 0, row = 0; tile < tiles.count; ++tile) {
    const int height = tiles.first_row(tile + 1) - row;
    const size_t first_run = (static_cast<size_t>(row) * blocks + first * height) * input.runs_per_block;
    work.input = reinterpret_cast<const Run*>(input.data) + first_run;
    work.sums = sums + row * kStripOutputs;
    run_tile<Kernel, Kernel::kMaxHeight>(height, work, extra...);
    work.ahead += work.ahead_bytes;
    row += height;
  }
}

// Runs a kernel over the whole strip. Each sum takes the columns in order, whatever the tiling.
template <class Kernel, class... Extra>
void walk_strip(const Strip& strip, const StripInput& input, float* sums, const Extra&... extra) {
  Kernel kernel;
  const int blocks = strip.layout.blocks();
  const int block_bytes = strip.layout.block_bytes();
  const int chunk_blocks = std::min(Kernel::chunk_blocks(block_bytes), blocks);
  const int lead = kFetchesNear && input.rows == 1 ? kNearBytes : chunk_blocks * block_bytes;
  for (int first = 0; first < blocks; first += chunk_blocks) {
    const std::byte* chunk = strip.data + static_cast<size_t>(first) * block_bytes;
    const int count = std::min(chunk_blocks, blocks - first);
    const TileWork<typename Kernel::Run> work{.weights = kernel.prepare_chunk(chunk, count),
                                              .blocks = count,
                                              .resumed = first > 0,
                                              .ahead = chunk + lead,
                                              .ahead_bytes = count * block_bytes};
    walk_rows<Kernel>(work, input, first, blocks, sums, extra...);
  }
}

// Spreads a tile's share of prefetches evenly over its steps, each of which reads StepBytes of weights.
template <int StepBytes>
class Prefetcher {
 public:
  template <class Run>
  HWY_INLINE Prefetcher(const TileWork<Run>& work, int steps)
      : next_(work.ahead), stride_(ceil_div(work.ahead_bytes, steps * kPerStep)) {}

  HWY_INLINE void step() {
    STRETTO_UNROLL
    for (int i = 0; i < kPerStep; ++i, next_ += stride_) prefetch(next_);
  }

 private:
  static constexpr int kPerStep = ceil_div(StepBytes, kCacheLine);

  const std::byte* next_;
  ptrdiff_t stride_;
};

}  // namespace stretto::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
