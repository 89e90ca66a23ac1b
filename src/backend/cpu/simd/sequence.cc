// Kernels that mix the rows of a sequence: attention and the delta net.
#include <algorithm>
#include <cmath>
#include <cstring>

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

// out[height, kPanel] (+)= x[height, steps] . panel[steps, kPanel].
struct PanelProduct {
  const float* x;  // With a stride of kQueryStride.
  const float* panel;
  int steps;
  float* out;
  size_t out_stride;
  bool resumed;
  const float* ahead;  // A panel to prefetch.

  template <int Height>
  static HWY_NOINLINE void run(const PanelProduct& work) {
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
      for (int i = 0; i < kPanel; i += kCacheLine / sizeof(float)) prefetch(work.ahead + step * kPanel + i);
      const Floats left = load(work.panel + step * kPanel);
      const Floats right = load(work.panel + step * kPanel + kLanes);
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

void store_key_value(const float* key, const float* value, HeadLayout layout, int slot, std::byte* head) {
  float* keys = reinterpret_cast<float*>(head) + slot / kPanel * kPanel * layout.head_size + slot % kPanel;
  for (int i = 0; i < layout.head_size; ++i) keys[i * kPanel] = key[i];
  float* values = reinterpret_cast<float*>(head + layout.values_offset()) + slot * kPanel;
  for (int i = 0; i < layout.padded_size(); i += kLanes) {
    store(load(value + i, std::clamp(layout.head_size - i, 0, kLanes)),
          values + i / kPanel * kPanel * kPageSlots + i % kPanel);
  }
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

// Keys are numbered from the chunk's first here.
void attend_tile(const AttentionChunk& chunk, const RowTiles& tiles, int tile) {
  const int first_query = tiles.first_row(tile);
  const int height = tiles.height(tile);
  int lows[kTileRows];
  int highs[kTileRows];
  int lo = kChunkKeys;
  int hi = 0;
  for (int r = 0; r < height; ++r) {
    lows[r] = std::clamp(chunk.visible[first_query + r].lo - chunk.first_key, 0, kChunkKeys);
    highs[r] = std::clamp(chunk.visible[first_query + r].hi - chunk.first_key, 0, kChunkKeys);
    if (lows[r] == highs[r]) continue;
    lo = std::min(lo, lows[r]);
    hi = std::max(hi, highs[r]);
  }
  if (lo >= hi) return;

  const HeadLayout layout = chunk.layout;
  const auto keys_at = [&](int key) {
    return reinterpret_cast<const float*>(chunk.pages[(chunk.first_key + key) / kPageSlots] + chunk.head_offset);
  };
  const auto values_at = [&](int key) { return keys_at(key) + layout.values_offset() / sizeof(float); };
  const auto key_panel = [&](int key) { return keys_at(key) + key % kPageSlots * layout.head_size; };

  // The first tile fetches just ahead of itself. The others find this chunk in cache, and share fetching the next.
  const auto in_next_chunk = [&](int key) {
    const KeyRow& keys = chunk.visible[first_query];
    const int next = chunk.first_key + key + kChunkKeys;
    return next >= keys.lo && next < keys.hi ? key + kChunkKeys : key;
  };
  const auto share_of_next_chunk = [&](int key) {
    return key / kPageSlots % (tiles.count - 1) == tile - 1 ? in_next_chunk(key) : key;
  };

  HWY_ALIGN float scores[kTileRows][kQueryStride];
  const int first = lo / kPanel * kPanel;
  for (int key = first; key < hi; key += kPanel) {
    const float* ahead = tile > 0            ? key_panel(share_of_next_chunk(key))
                         : key + kPanel < hi ? key_panel(key + kPanel)
                                             : values_at(lo);
    run_tile<PanelProduct>(height, PanelProduct{chunk.queries + first_query * kQueryStride, key_panel(key),
                                                layout.head_size, scores[0] + key, kQueryStride, false, ahead});
  }
  for (int r = 0; r < height; ++r) weigh_keys(scores[r], first, hi, lows[r], highs[r], chunk.partial(first_query + r));

  // Only slots that some query sees are read, since the others may hold NaN.
  float* sums = chunk.partial(first_query).sums();
  const size_t sums_stride = AttentionChunk::partial_bytes(layout) / sizeof(float);
  for (int key = lo; key < hi;) {
    const int end = std::min(hi, (key / kPageSlots + 1) * kPageSlots);
    const float* values = values_at(key) + key % kPageSlots * kPanel;
    const float* ahead = tile > 0   ? values_at(share_of_next_chunk(key))
                         : end < hi ? values_at(end)
                                    : keys_at(in_next_chunk(lo));
    for (int i = 0; i < layout.head_size; i += kPanel) {
      run_tile<PanelProduct>(height, PanelProduct{scores[0] + key, values + i * kPageSlots, end - key, sums + i,
                                                  sums_stride, key > lo, ahead + i * kPageSlots});
    }
    key = end;
  }
}

void attend(const AttentionChunk& chunk) {
  const RowTiles tiles{chunk.count};
  for (int tile = 0; tile < tiles.count; ++tile) attend_tile(chunk, tiles, tile);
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
  kernels.store_key_value = store_key_value;
  kernels.attend = attend;
  kernels.convolve = convolve;
  kernels.delta_step = delta_step;
}

}  // namespace stretto::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
