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

// On AMD processors with AVX-512, even a near prefetch disturbs the hardware's prefetcher: on Zen 4, a matmul that
// waits for memory is up to 6% faster without any.
inline constexpr bool kLeavesStreamsToHardware = kLanes == 16;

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

// A quad is four consecutive columns, which is what one lane of an integer dot product takes.
inline constexpr int kPieceQuads = kPieceColumns / 4;

// One quad of a piece's affine codes for a vector of outputs, with a byte for each code.
template <int Bits>
HWY_INLINE Words load_quad(const std::byte* piece, int quad) {
  const auto field = [piece](int word, int shift, uint32_t mask) HWY_ATTR {
    const Words words = load_words(piece + word * kWordRowBytes);
    return (shift == 0 ? words : hn::ShiftRightSame(words, shift)) & hn::Set(kU32, mask * 0x01010101U);
  };
  if constexpr (Bits == 4) return field(quad / 2, quad % 2 * 4, 0x0F);
  if constexpr (Bits == 6)
    return quad < 3 ? field(quad, 0, 0x3F) : field(0, 6, 0x03) | field(1, 4, 0x0C) | field(2, 2, 0x30);
  return load_words(piece + quad * kWordRowBytes);
}

// The biases that go with `scales`, from the planes at the end of an affine block.
HWY_INLINE Floats load_biases(const StripLayout& layout, const std::byte* planes, int output, Floats scales) {
  return layout.zero_point ? scales * splat(-*layout.zero_point)
                           : load_as_floats(layout.scale_type, planes, kStripOutputs + output);
}

// How many vectors wide a tile is, if each takes `registers` registers. It is as wide as fits, so that a tile of few
// rows still has enough independent sums to hide the latency of an addition.
constexpr int tile_vectors(int registers) {
  int vectors = std::min(kStripOutputs / kLanes, 8);
  while (registers * vectors > kAccumulators + 4) vectors /= 2;
  return vectors;
}

// Row `row`'s first piece in a packed input, and the distance to its next.
template <class Piece>
struct RowPieces {
  Piece* first;
  int stride;

  RowPieces(std::byte* input, int pieces, int row, int rows) {
    const RowTiles tiles{rows};
    const int tile = tiles.tile_of(row);
    first = reinterpret_cast<Piece*>(input) + static_cast<size_t>(tiles.first_row(tile)) * (pieces - 1) + row;
    stride = tiles.height(tile);
  }
  Piece& operator[](int piece) const { return first[piece * stride]; }
};

// One tile of rows against some blocks of a strip.
template <class Piece>
struct TileWork {
  const std::byte* weights;
  int blocks;
  int pieces;  // Of each row of the input. The last block of a strip may have fewer than the others.
  const Piece* input;
  float* sums;   // [height, kStripOutputs].
  bool resumed;  // Whether `sums` has earlier blocks' results.

  // Tiles share the fetching of the next chunk, so that memory stays busy while all of them compute.
  const std::byte* ahead;
  int ahead_bytes;
};

struct StripInput {
  const std::byte* data;
  int rows;
  int row_pieces;
  int block_pieces = 1;
};

// A kernel may replace these.
struct TileDefaults {
  static constexpr int kMaxHeight = kTileRows;

  // Up to this many rows, a tile reads the strip in order and waits for memory rather than for arithmetic.
  static constexpr int kMemoryBoundRows = 1;

  static int chunk_blocks(int block_bytes) { return std::max(1, kChunkBytes / block_bytes); }
  static const std::byte* prepare_chunk(const std::byte* weights, int /*blocks*/) { return weights; }
};

// Runs a kernel for every tile of rows over one chunk, which starts at piece `first` of each row.
template <class Kernel, class Piece, class... Extra>
void walk_rows(TileWork<Piece> work, const StripInput& input, int first, float* sums, const Extra&... extra) {
  const RowTiles tiles{input.rows};
  work.ahead_bytes = ceil_div(work.ahead_bytes, tiles.count);
  for (int tile = 0, row = 0; tile < tiles.count; ++tile) {
    const int height = tiles.first_row(tile + 1) - row;
    const size_t first_piece = static_cast<size_t>(row) * input.row_pieces + first * height;
    work.input = reinterpret_cast<const Piece*>(input.data) + first_piece;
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
  const bool streams = prefetches_near() && input.rows <= Kernel::kMemoryBoundRows;
  const int lead = streams ? kNearBytes : chunk_blocks * block_bytes;
  for (int first = 0; first < blocks; first += chunk_blocks) {
    const std::byte* chunk = strip.data + static_cast<size_t>(first) * block_bytes;
    const int count = std::min(chunk_blocks, blocks - first);
    const int first_piece = first * input.block_pieces;
    const TileWork<typename Kernel::Piece> work{
        .weights = kernel.prepare_chunk(chunk, count),
        .blocks = count,
        .pieces = std::min(count * input.block_pieces, input.row_pieces - first_piece),
        .resumed = first > 0,
        .ahead = chunk + lead,
        .ahead_bytes = streams && kLeavesStreamsToHardware ? 0 : count * block_bytes};
    walk_rows<Kernel>(work, input, first_piece, sums, extra...);
  }
}

// Spreads a tile's share of prefetches evenly over its steps, each of which reads StepBytes of weights.
template <int StepBytes>
class Prefetcher {
 public:
  template <class Piece>
  HWY_INLINE Prefetcher(const TileWork<Piece>& work, int steps)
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
