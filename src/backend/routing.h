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

// Each row chooses the `top_k` experts with the largest logits (the lower index on ties), and weights each by its
// softmax times `expert_scale`. The choices serve one Experts op, which must come before the next Route.
struct Route {
  Rows logits;  // [rows, experts].
  int top_k = 0;
  bool renormalize = true;          // The softmax is over the chosen experts, or else over all.
  Rows expert_scale;                // [1, experts]; optional.
  ExpertChoice* choices = nullptr;  // Device memory, [rows, top_k]. A row's are written by falling logit.
};

}  // namespace stretto
