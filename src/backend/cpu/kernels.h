// The inner loops, compiled once for each instruction set. Each runs on the calling thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "backend/cpu/layout.h"
#include "backend/ops.h"

namespace stretto::cpu {

inline constexpr int kChunkKeys = 256;
inline constexpr int kMaxHeadSize = 512;
inline constexpr int kQueryStride =
    kMaxHeadSize + 16;  // Not a power of two, so that rows fall in different cache sets.
inline constexpr int kMaxTileRows = 12;

// What a query makes of some keys. Its padded_size() sums of weight * value follow it in memory.
struct alignas(kCacheLine) PartialAttention {
  float largest;     // Score.
  float weight_sum;  // Of exp(score - largest).

  float* sums() { return reinterpret_cast<float*>(this + 1); }
};

// Queries of one KV head against one chunk of keys.
struct AttentionChunk {
  HeadLayout layout;
  std::byte* const* pages = nullptr;
  size_t head_offset = 0;  // Within a page.
  int first_key = 0;

  int count = 0;
  const float* queries = nullptr;  // [count, kQueryStride], scaled.
  const KvRow* visible = nullptr;  // [count].
  std::byte* partials = nullptr;   // Those of queries that see nothing here mean nothing.

  static size_t partial_bytes(HeadLayout head) { return sizeof(PartialAttention) + sizeof(float) * head.padded_size(); }
  PartialAttention& partial(int query) const {
    return *reinterpret_cast<PartialAttention*>(partials + query * partial_bytes(layout));
  }
};

// One row of one value head of the delta net.
struct DeltaStep {
  int key_size = 0;
  int value_size = 0;
  const float* q = nullptr;
  const float* k = nullptr;
  const float* v = nullptr;
  float decay = 0;
  float beta = 0;
  const float* state = nullptr;  // key_size * value_size numbers in the kernel's order.
  float* next_state = nullptr;   // May be `state`.
  float* out = nullptr;
};

struct Exponentials {
  float sum = 0;           // Of exp(d), with d = (x - largest) * scale.
  float weighted_sum = 0;  // Of d * exp(d).
};

struct Kernels {
  const char* name = nullptr;

  // Packs view's rows, at most kStripOutputs.
  void (*pack_strip)(const WeightView& view, const StripLayout& layout, std::byte* strip) = nullptr;

  // One output's weights.
  void (*read_weights)(const Strip& strip, int output, float* out) = nullptr;

  // Packs x as row `row` of an input of `rows` rows.
  void (*pack_floats)(const float* x, int columns, int row, int rows, std::byte* input) = nullptr;
  void (*quantize)(const float* x, int columns, InputForm form, int row, int rows, std::byte* input) = nullptr;

  // sums[rows, kStripOutputs] = input . strip^T.
  void (*multiply_floats)(const Strip& strip, const std::byte* input, int rows, float* sums) = nullptr;
  void (*multiply_affine)(const Strip& strip, const std::byte* input, int rows, float* sums) = nullptr;
  InputForm (*affine_input_form)(const StripLayout& layout) = nullptr;

  // sums[rows, kStripOutputs] += input . strip, for that many columns from `first_column`. The input has a column for
  // each of the strip's outputs.
  void (*multiply_transposed)(const Strip& strip, int first_column, const std::byte* input, int rows,
                              float* sums) = nullptr;

  // As the ops of these names, for one row. Whatever is optional there may be null.
  void (*norm)(const float* x, int size, const float* weight, float epsilon, const float* residual, float scale,
               float* out) = nullptr;
  void (*combine)(const float* a, float a_scale, const float* b, float b_scale, int size, float* out) = nullptr;
  void (*gate)(const float* x, const float* gate, Activation activation, int size, float* out) = nullptr;
  void (*rotate)(float* head, const float* angles, int pairs, int span) = nullptr;

  void (*soft_cap)(float* x, int size, float cap) = nullptr;
  float (*largest)(const float* x, int size) = nullptr;

  // Also writes each exp(d) to `out`, unless that is null.
  Exponentials (*exponentiate)(const float* x, int size, float largest, float scale, float* out) = nullptr;

  // The first index from `first` on whose x is at least `threshold`, or `size`.
  int (*find_at_least)(const float* x, int first, int size, float threshold) = nullptr;

  // Reads every byte of a multiple of 4096, as `streams` interleaved parts.
  float (*stream_through)(const std::byte* data, size_t bytes, int streams) = nullptr;

  void (*store_kv_slot)(const float* key, const float* value, HeadLayout layout, int slot, std::byte* head) = nullptr;
  void (*move_kv_slot)(HeadLayout layout, int from_slot, const std::byte* from, int to_slot, std::byte* to) = nullptr;
  void (*attend)(const AttentionChunk& chunk) = nullptr;

  // out = silu(the sum of inputs[tap] * weights[tap]), with `weights` as [taps, size].
  void (*convolve)(const float* const* inputs, const float* weights, int taps, int size, float* out) = nullptr;
  void (*delta_step)(const DeltaStep& step) = nullptr;
};

// For one of cpu_simd_targets(), or the best of them if `target` is empty.
Kernels select_kernels(std::string_view target);

}  // namespace stretto::cpu
