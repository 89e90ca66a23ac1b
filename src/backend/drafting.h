// The ops that only block drafters use: DFlash 2's convolution, and picking drafts one after another from logits that
// stay on the device.
#pragma once

#include <cstdint>

#include "backend/rows.h"
#include "base/token.h"

namespace stretto {

// A causal convolution along each block of rows, whose kernel has a fixed part and one that each row brings:
// out[j][i] = the sum over taps t <= slots[j] of (base[t][i] + dynamic[j][t * groups + i / group size]) * x[j - t][i].
struct BlockConvolution {
  Rows x;                           // Any, [rows, width].
  DeviceSpan<const int32_t> slots;  // Each row's index within its block.
  Rows base;                        // [taps, width].
  Rows dynamic;                     // [rows, taps * groups], where `groups` divides the width.
  Rows out;                         // Any; F32 to accumulate. It may not be `x`.
  bool accumulate = false;
};

// In place: z = soft_cap * tanh(z / soft_cap), and then each z below its row's top_k-th largest becomes -infinity.
struct LimitLogits {
  Rows logits;
  float soft_cap = 0;  // 0 is off, as is a top_k of 0.
  int top_k = 0;
};

// The fields are those of ScoreRequest.
struct DraftPick {
  int32_t score = 0;  // Where the result goes among Backend::wait's.
  int32_t alternatives = 0;
  float temperature = 0;
  float noise_weight = 0;
  uint64_t key = 0;
};

// Makes a Score from each row of logits, as Scoring does from the head's. Later ops may use it as a picked_token.
struct PickDrafts {
  Rows logits;
  DeviceSpan<const DraftPick> picks;  // One for each row.
  int scores = 0;                     // More than any pick's `score`.
  DeviceSpan<const Token> token_ids;  // As in Scoring.

  // Optional, [rows, 1]. Score::probability is the sigmoid of this plus the bias.
  Rows confidence;
  float confidence_bias = 0;
};

}  // namespace stretto
