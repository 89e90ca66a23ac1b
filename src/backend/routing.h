// Routing: which experts each row of a mixture-of-experts layer goes to, and with what weights.
#pragma once

#include <cstdint>

#include "backend/rows.h"

namespace stretto {

struct ExpertChoice {
  int32_t expert = 0;
  float weight = 0;
  int32_t place = 0;  // For the back end, which notes here where the row lies once rows are sorted by expert.
};

// The router of DeepSeek-V3 and LLaDA2. An expert's score is the sigmoid of its logit. Experts are ranked by their
// score plus their bias, but weighted by their score alone, times `scale`. The lower index wins every tie.
struct SigmoidRouting {
  Rows bias;  // [1, experts].
  float scale = 1;

  // The experts form `groups` equal runs, each valued at the sum of its two best. A row chooses only within its
  // `top_groups` best runs.
  int groups = 1;
  int top_groups = 1;

  // If set, these replace the groups. Every `block_rows` consecutive rows value each expert at its best over those
  // rows, and choose only among their `block_experts` best.
  int block_rows = 0;
  int block_experts = 0;
};

// Each row chooses the `top_k` experts with the largest logits (the lower index on ties), and weights each by its
// softmax times `expert_scale`. Only the two matmuls of a shared MLP may come between this and its Experts op.
struct Route {
  Rows logits;  // [rows, experts].
  int top_k = 0;
  bool renormalize = true;          // The chosen experts' shares are made to sum to 1.
  Rows expert_scale;                // [1, experts]; optional.
  ExpertChoice* choices = nullptr;  // Device memory, [rows, top_k]. A row's are written best first.
  SigmoidRouting sigmoid;           // If it has a bias, it takes the place of the softmax and of `expert_scale`.
};

}  // namespace stretto
