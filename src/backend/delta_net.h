// The gated delta net of Qwen3.5: a recurrent layer whose state can be rolled back over a block of drafts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/rows.h"

namespace stretto {

// The most rows that one sequence may run without knowing whether they stay.
inline constexpr int kMaxTentativeRows = 32;

struct DeltaNetShape {
  int key_heads = 0;
  int value_heads = 0;  // Value head j uses key head j * key_heads / value_heads.
  int key_size = 0;     // A multiple of 32, at most 256; likewise `value_size`.
  int value_size = 0;
  int conv_size = 0;  // At most 8.

  int channels() const { return 2 * key_heads * key_size + value_heads * value_size; }
};

// Consecutive rows of one sequence. Its state holds the matrices, the convolution's history and a log of the inputs of
// its last tentative rows. The op folds in the first `replay` logged rows, runs the `settled` leading new rows, saves
// the state, and then runs and logs the others. Every row takes the same arithmetic, whichever of the three it is.
struct DeltaNetSegment {
  std::byte* state = nullptr;  // Of all layers, one after another. All zero at the start of a sequence.
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t replay = 0;
  int32_t settled = 0;
};

// Per row: [q | k | v] = silu(causal convolution of qkv); per head, k is scaled to length 1 and q to key_size^-1/2,
// both with 1e-6 added to the sum of squares; beta = sigmoid(b); g = exp(-exp(a_log) * softplus(a + dt_bias));
// S = g S; S += beta (v - S k) k^T; out = S q.
struct DeltaNet {
  DeltaNetShape shape;
  DeviceSpan<const DeltaNetSegment> segments;
  size_t layer_offset = 0;  // Of this layer within a state, in bytes.

  Rows qkv;  // [rows, channels].
  Rows a;    // [rows, value_heads]; likewise `b`.
  Rows b;
  Rows conv_weights;  // [channels, conv_size]; the last tap multiplies the current row.
  Rows a_log;         // [1, value_heads]; likewise `dt_bias`.
  Rows dt_bias;
  Rows out;  // [rows, value_heads * value_size].
};

}  // namespace stretto
