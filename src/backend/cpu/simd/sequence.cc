// Kernels that mix the rows of a sequence: attention and the delta net.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

// clang-format off
#include "backend/cpu/simd/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/sequence.cc"
#include <hwy/foreach_target.h>
#include "backend/cpu/simd/vectors.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace stretto::cpu::HWY_NAMESPACE {
namespace {

// The cache's numbers are F32 or F16. They are rounded once, when they are stored, and all arithmetic on them is in
// F32.
using Half = hwy::float16_t;
constexpr hn::Rebind<Half, decltype(kF32)> kF16;

HWY_INLINE Floats load_cached(const float* from) { return load(from); }
HWY_INLINE Floats load_cached(const Half* from) { return hn::PromoteTo(kF32, hn::LoadU(kF16, from)); }

HWY_INLINE void store_cached(Floats value, float* to) { store(value, to); }

// Saturates, since one infinite key would turn every later row into NaN.
HWY_INLINE void store_cached(Floats value, Half* to) {
  const Floats largest = splat(65504);
  hn::StoreU(hn::DemoteTo(kF16, hn::IfThenElse(hn::Abs(value) > largest, hn::CopySign(largest, value), value)), kF16,
             to);
}

// out[height, kPanel] (+)= x[height, steps] . panel[steps, kPanel].
template <class Cached>
struct PanelMatmul {
  const float* x;  // With a stride of kQueryStride.
  const Cached* panel;
  int steps;
  float* out;
  size_t out_stride;
  bool resumed;
  const Cached* ahead;  // A panel to prefetch.

  template <int Height>
  static HWY_NOINLINE void run(const PanelMatmul& work) {
    Floats sums[Height][2];
    STRETTO_UNROLL
    for (int r = 0; r < Height; ++r) {
      STRETTO_UNROLL
      for (int v = 0; v < 2; ++v) {
        sums[r][v] = work.resumed ? load(work.out + r * work.out_stride + v * kLanes) : hn::Zero(kF32);
      }
    }
    for (ptrdiff_t step = 0; step < work.steps; ++step) {
      STRETTO_UNROLL
      for (int i = 0; i < kPanel; i += kCacheLine / sizeof(Cached)) prefetch(work.ahead + step * kPanel + i);
      const Floats left = load_cached(work.panel + step * kPanel);
      const Floats right = load_cached(work.panel + step * kPanel + kLanes);
      STRETTO_UNROLL
      for (int r = 0; r < Height; ++r) {
        const Floats value = splat(work.x[r * kQueryStride + step]);
        sums[r][0] = hn::MulAdd(value, left, sums[r][0]);
        sums[r][1] = hn::MulAdd(value, right, sums[r][1]);
      }
    }
    float* out = work.out;
    const size_t stride = work.out_stride;
    STRETTO_UNROLL
    for (int r = 0; r < Height; ++r, out += stride) {
      store(sums[r][0], out);
      store(sums[r][1], out + kLanes);
    }
  }
};

// Where a slot's numbers lie among a head's.
int key_index(HeadLayout layout, int slot, int i) {
  return (slot / kPanel * layout.head_size + i) * kPanel + slot % kPanel;
}
int value_index(HeadLayout layout, int slot, int i) {
  return layout.head_size * kPageSlots + (i / kPanel * kPageSlots + slot) * kPanel + i % kPanel;
}

template <class Cached>
void store_slot(const float* key, const float* value, HeadLayout layout, int slot, Cached* head) {
  Cached rounded_key[kMaxHeadSize];
  for (int i = 0; i < layout.padded_size(); i += kLanes) {
    const int lanes = std::clamp(layout.head_size - i, 0, kLanes);
    store_cached(load(key + i, lanes), rounded_key + i);
    store_cached(load(value + i, lanes), head + value_index(layout, slot, i));
  }
  for (int i = 0; i < layout.head_size; ++i) head[key_index(layout, slot, i)] = rounded_key[i];
}

void store_kv_slot(const float* key, const float* value, HeadLayout layout, int slot, std::byte* head) {
  if (layout.type == FloatType::kF16) return store_slot(key, value, layout, slot, reinterpret_cast<Half*>(head));
  store_slot(key, value, layout, slot, reinterpret_cast<float*>(head));
}

template <size_t Bytes>
void move_slot(HeadLayout layout, int from_slot, const std::byte* from, int to_slot, std::byte* to) {
  for (int i = 0; i < layout.head_size; ++i) {
    std::memmove(to + Bytes * key_index(layout, to_slot, i), from + Bytes * key_index(layout, from_slot, i), Bytes);
  }
  for (int i = 0; i < layout.padded_size(); i += kPanel) {
    std::memmove(to + Bytes * value_index(layout, to_slot, i), from + Bytes * value_index(layout, from_slot, i),
                 Bytes * kPanel);
  }
}

void move_kv_slot(HeadLayout layout, int from_slot, const std::byte* from, int to_slot, std::byte* to) {
  const auto move = layout.type == FloatType::kF16 ? move_slot<sizeof(Half)> : move_slot<sizeof(float)>;
  move(layout, from_slot, from, to_slot, to);
}

// Turns scores[first, end) into weights, which are 0 outside [lo, hi). A key's lane follows from its position, and
// zeros change no sum, so the result does not depend on how far [first, end) reaches for the sake of other queries.
void weigh_keys(float* scores, int first, int end, int lo, int hi, PartialAttention& partial) {
  Floats largest = splat(-INFINITY);
  for (int key = first; key < end; key += kLanes) {
    Floats score = load(scores + key);
    if (key < lo || key + kLanes > hi) {
      const Floats keys = hn::Iota(kF32, key);
      score = hn::IfThenElse(hn::And(keys >= splat(lo), keys < splat(hi)), score, splat(-INFINITY));
      store(score, scores + key);
    }
    largest = hn::Max(largest, score);
  }
  partial.largest = hn::ReduceMax(kF32, largest);
  largest = splat(lo < hi ? partial.largest : 0);
  Floats sum = hn::Zero(kF32);
  for (int key = first; key < end; key += kLanes) {
    const Floats weight = exp_of_negative(load(scores + key) - largest);
    store(weight, scores + key);
    sum = sum + weight;
  }
  partial.weight_sum = hn::ReduceSum(kF32, sum);
}

// What one query sees of a chunk, with keys and slots numbered from the chunk's first.
struct View {
  int lo = 0;
  int hi = 0;
  int base = 0;  // Keys below it are in their own slots.
  uint64_t path = 0;

  static View of(const KvRow& keys, int first_key) {
    return {std::clamp(keys.lo - first_key, 0, kChunkKeys), std::clamp(keys.hi - first_key, 0, kChunkKeys),
            keys.hi - std::popcount(keys.path) - first_key, keys.path};
  }

  // Calls visit(key, slot) for the keys on the path. Both ascend, and a slot is never below its key.
  template <class Visit>
  void along_path(const Visit& visit) const {
    int key = base;
    for (uint64_t rest = path; rest != 0 && key < hi; rest &= rest - 1, ++key) {
      if (key >= lo) visit(key, base + std::countr_zero(rest));
    }
  }
};

// A register tile of queries against a chunk. Both matmuls run over slots, for all the queries at once. A tree node
// takes its scores to its keys' places for the softmax and its weights back; as its slots are in the order of its keys,
// and the slots between them get weight 0, its sums are those of a chain.
template <class Cached>
class AttentionTile {
 public:
  AttentionTile(const AttentionChunk& chunk, const RowTiles& tiles, int tile)
      : chunk_(chunk),
        tile_(tile),
        tiles_(tiles.count),
        first_query_(tiles.first_row(tile)),
        height_(tiles.height(tile)) {
    for (int r = 0; r < height_; ++r) {
      const View& view = views_[r] = View::of(chunk.visible[first_query_ + r], chunk.first_key);
      if (view.lo == view.hi) continue;
      first_key_ = std::min(first_key_, view.lo);
      see(view.lo, std::min(view.hi, view.base));
      view.along_path([&](int, int slot) { see(slot, slot + 1); });
    }
  }

  void run() {
    if (end_slot_ == 0) return;
    score_slots();
    for (int r = 0; r < height_; ++r) weigh_slots(r);
    sum_values();
  }

 private:
  using Panel = PanelMatmul<Cached>;

  static constexpr int kPathSlots = 64;
  static constexpr int kPages = (kChunkKeys + kPathSlots) / kPageSlots;
  static_assert(kPageSlots == 32 && kPages * kPageSlots <= kQueryStride);

  static uint32_t low_bits(int count) { return static_cast<uint32_t>((uint64_t{1} << std::clamp(count, 0, 32)) - 1); }

  void see(int first, int end) {
    if (first >= end) return;
    end_slot_ = std::max(end_slot_, end);
    for (int page = first / kPageSlots; page * kPageSlots < end; ++page) {
      seen_[page] |= low_bits(end - page * kPageSlots) & ~low_bits(first - page * kPageSlots);
    }
  }

  // The first page after `page` that a query sees, or kPages.
  int next_page(int page) const {
    for (++page; page < kPages && seen_[page] == 0;) ++page;
    return page;
  }

  const Cached* keys_of(int page) const {
    return reinterpret_cast<const Cached*>(chunk_.pages[chunk_.first_key / kPageSlots + page] + chunk_.head_offset);
  }
  const Cached* values_of(int page) const { return keys_of(page) + value_index(chunk_.layout, 0, 0); }

  // The page a chunk later if it is sure to be read, or else the same one.
  int in_next_chunk(int page) const {
    const KvRow& keys = chunk_.visible[first_query_];
    const int key = chunk_.first_key + page * kPageSlots + kChunkKeys;
    return key >= keys.lo && key < keys.hi - std::popcount(keys.path) ? page + kChunkKeys / kPageSlots : page;
  }

  // The first tile prefetches just ahead of itself. The others find this chunk in cache, and share fetching the next.
  int share_of_next_chunk(int page) const { return page % (tiles_ - 1) == tile_ - 1 ? in_next_chunk(page) : page; }

  // The keys or values that the first tile will read kLeadBytes after those of this page. It reads the keys of the
  // pages that it sees, then their values, and then goes on to the next chunk.
  const Cached* upcoming(int page, bool in_values) const {
    constexpr int kLeadBytes = 8 << 10;
    const auto page_bytes = static_cast<int>(sizeof(Cached)) * kPageSlots * chunk_.layout.head_size;
    int round = in_values ? 1 : 0;
    for (int lead = 0; lead < kLeadBytes; lead += page_bytes) {
      page = next_page(page);
      if (page < kPages) continue;
      page = next_page(-1);
      ++round;
    }
    return round == 0 ? keys_of(page) : round == 1 ? values_of(page) : keys_of(in_next_chunk(page));
  }

  void score_slots() {
    const int size = chunk_.layout.head_size;
    for (int page = next_page(-1); page < kPages; page = next_page(page)) {
      const Cached* ahead = tile_ > 0 ? keys_of(share_of_next_chunk(page)) : upcoming(page, false);
      for (int slot = 0; slot < kPageSlots; slot += kPanel) {
        if ((seen_[page] >> slot & low_bits(kPanel)) == 0) continue;
        run_tile<Panel>(height_,
                        Panel{chunk_.queries + first_query_ * kQueryStride, keys_of(page) + slot * size, size,
                              scores_[0] + page * kPageSlots + slot, kQueryStride, false, ahead + slot * size});
      }
    }
  }

  void weigh_slots(int r) {
    const View& view = views_[r];
    float* scores = scores_[r];
    view.along_path([&](int key, int slot) { scores[key] = scores[slot]; });
    weigh_keys(scores, first_key_ / kLanes * kLanes, end_slot_, view.lo, view.hi, chunk_.partial(first_query_ + r));
    float weights[kPathSlots];
    view.along_path([&](int key, int) { weights[key - view.base] = std::exchange(scores[key], 0.0F); });
    view.along_path([&](int key, int slot) { scores[slot] = weights[key - view.base]; });
  }

  // Only slots that some query sees are read, since the others may hold NaN.
  void sum_values() {
    float* sums = chunk_.partial(first_query_).sums();
    const size_t sums_stride = AttentionChunk::partial_bytes(chunk_.layout) / sizeof(float);
    bool resumed = false;
    for (int page = next_page(-1); page < kPages; page = next_page(page)) {
      const Cached* ahead = tile_ > 0 ? values_of(share_of_next_chunk(page)) : upcoming(page, true);
      for (uint32_t rest = seen_[page]; rest != 0; resumed = true) {
        const int slot = std::countr_zero(rest);
        const int count = std::countr_one(rest >> slot);
        rest &= ~low_bits(slot + count);
        for (int i = 0; i < chunk_.layout.head_size; i += kPanel) {
          run_tile<Panel>(
              height_, Panel{scores_[0] + page * kPageSlots + slot, keys_of(page) + value_index(chunk_.layout, slot, i),
                             count, sums + i, sums_stride, resumed, ahead + i * kPageSlots});
        }
      }
    }
  }

  HWY_ALIGN float scores_[kTileRows][kQueryStride];
  const AttentionChunk& chunk_;
  int tile_;
  int tiles_;
  int first_query_;
  int height_;
  View views_[kTileRows];
  uint32_t seen_[kPages] = {};  // A bit for each slot.
  int first_key_ = kChunkKeys;
  int end_slot_ = 0;
};

template <class Cached>
void attend_as(const AttentionChunk& chunk) {
  const RowTiles tiles{chunk.count};
  for (int tile = 0; tile < tiles.count; ++tile) AttentionTile<Cached>(chunk, tiles, tile).run();
}

void attend(const AttentionChunk& chunk) {
  chunk.layout.type == FloatType::kF16 ? attend_as<Half>(chunk) : attend_as<float>(chunk);
}

void convolve(const float* const* inputs, const float* weights, int taps, int size, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    Floats sum = hn::Zero(kF32);
    for (int tap = 0; tap < taps; ++tap) sum = hn::MulAdd(load(inputs[tap] + i), load(weights + tap * size + i), sum);
    store(sum * sigmoid(sum), out + i);
  }
}

// The state is [value_size / kLanes][key_size][kLanes]. Several partial sums hide the latency of an addition.
HWY_FLATTEN void delta_step(const DeltaStep& arguments) {
  constexpr int kSums = 8;
  const DeltaStep step = arguments;
  const auto sum_over_keys = [&](const auto& term, const float* factors) HWY_ATTR {
    Floats sums[kSums];
    STRETTO_UNROLL
    for (Floats& sum : sums) sum = hn::Zero(kF32);
    for (int key = 0; key < step.key_size; key += kSums) {
      STRETTO_UNROLL
      for (int i = 0; i < kSums; ++i) sums[i] = hn::MulAdd(term(key + i), splat(factors[key + i]), sums[i]);
    }
    return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
  };
  const Floats decay = splat(step.decay);
  for (int value = 0; value < step.value_size; value += kLanes) {
    const float* state = step.state + value * step.key_size;
    float* next_state = step.next_state + value * step.key_size;
    const Floats recalled = sum_over_keys([&](int key) HWY_ATTR { return load(state + key * kLanes); }, step.k);
    const Floats correction = splat(step.beta) * hn::NegMulAdd(decay, recalled, load(step.v + value));
    const auto update = [&](int key) HWY_ATTR {
      const Floats updated = hn::MulAdd(splat(step.k[key]), correction, decay * load(state + key * kLanes));
      store(updated, next_state + key * kLanes);
      return updated;
    };
    store(sum_over_keys(update, step.q), step.out + value);
  }
}

}  // namespace

void install_sequence(Kernels& kernels) {
  kernels.store_kv_slot = store_kv_slot;
  kernels.move_kv_slot = move_kv_slot;
  kernels.attend = attend;
  kernels.convolve = convolve;
  kernels.delta_step = delta_step;
}

}  // namespace stretto::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
