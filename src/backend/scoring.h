// The head: from hidden rows to a small summary per row. Logits never leave the device.
#pragma once

#include <cstdint>
#include <span>

#include "backend/rows.h"
#include "base/token.h"

namespace stretto {

class Matrix;

inline constexpr int kMaxAlternatives = 20;

// Penalties and bias for one token: z += bias; z = z > 0 ? z / repetition : z * repetition; z -= penalty.
struct Adjustment {
  Token token = 0;
  float bias = 0;
  float repetition = 1;
  float penalty = 0;
};

// What one row wants. Below, z is its logits after the soft cap, and the lower id wins every tie.
struct ScoreRequest {
  // The candidates are the tokens that `allowed` and `excluded` leave, with `adjustments` applied.
  std::span<const Adjustment> adjustments;  // Host memory; ascending by token, each once.
  std::span<const uint32_t> allowed;        // Host memory; bit t % 32 of word t / 32. Empty allows all.
  Token excluded = kNoToken;

  // At temperature 0 the pick is the best candidate. Otherwise candidates are divided by it and filtered: top_k keeps
  // those not below the k-th largest; top_p then drops each whose strictly larger ones hold at least that share of
  // what is left; min_p drops those below that share of the best. The pick is the argmax of what remains plus
  // noise_weight * gumbel(key, token).
  float temperature = 0;
  int top_k = 0;  // 0 is off.
  float top_p = 1;
  float min_p = 0;
  uint64_t key = 0;
  float noise_weight = 1;

  // A denoiser's belief, wanted if `belief_temperature` is positive: p = softmax(z / belief_temperature) over the
  // `belief_top_k` largest z (0 is all), which then also bounds the candidates.
  float belief_temperature = 0;
  int belief_top_k = 0;
  float* soft_embedding = nullptr;  // Device memory; if set, it receives the sum of p[t] * head row t.

  int alternatives = 0;  // How many of the largest z to list, up to kMaxAlternatives.
};

struct Alternative {
  Token token = kNoToken;
  float logprob = 0;
};

// Log-probabilities are log-softmax(z) over the whole head, untouched by anything in the request. Their bits do not
// depend on what else was asked for.
struct Score {
  Token token = kNoToken;  // The pick.
  float logprob = 0;
  Token best = kNoToken;  // The best candidate.
  float best_logprob = 0;

  // Of the belief, if wanted.
  float probability = 0;  // p[token].
  float best_probability = 0;
  float entropy = 0;  // In nats.

  Alternative alternatives[kMaxAlternatives];  // By falling z.
};

// Limits each row to the tokens of its best clusters (the centroid head of Gemma's assistant); other z are -infinity.
struct Shortlist {
  Rows cluster_scores;  // [rows, clusters].
  int top_clusters = 0;
  DeviceSpan<const Token> members;  // [clusters, head outputs / clusters], rows of the head.
};

struct Scoring {
  Rows hidden;  // Operand.
  const Matrix* head = nullptr;
  float soft_cap = 0;  // If positive, z = soft_cap * tanh(logit / soft_cap).

  // For a drafter's reduced vocabulary: the token that each row of the head stands for. Picks, alternatives and Gumbel
  // draws are in those ids. Requests for such a head have no adjustments, `allowed` or `excluded`.
  DeviceSpan<const Token> token_ids;
  Shortlist shortlist;  // Optional.

  std::span<const ScoreRequest> requests;  // Host memory, one for each row of `hidden`.
  int first_score = 0;                     // Where the results go among Backend::wait's.
};

// A token that is not known on the host yet: the pick of score `index`, queued earlier before the same `submit`.
constexpr Token picked_token(int index) { return -2 - index; }
constexpr bool is_picked_token(Token token) { return token < kNoToken; }
constexpr int picked_index(Token token) { return -2 - token; }

}  // namespace stretto
