// From one row's logits to its pick.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/scoring.h"

namespace stretto::cpu {

// Logits, and the token that each stands for.
struct Logits {
  float* z = nullptr;
  int size = 0;
  const Token* tokens = nullptr;  // If null, a logit's token is its index.

  Token token(int index) const { return tokens != nullptr ? tokens[index] : index; }
};

struct RankedLogit {
  float z;
  Token token;
  int index;
};

// The k largest finite logits of those offered, with the lower token on ties; so the order of offers does not matter.
class LargestLogits {
 public:
  void reset(int k);

  // Takes z[0, size), which are the logits from `first_index` on. `tokens` is of all logits, or null.
  void offer(const Kernels& kernels, const float* z, int size, int first_index, const Token* tokens);
  void merge(const LargestLogits& other);

  // Best first.
  std::span<const RankedLogit> sorted();

 private:
  void add(const RankedLogit& logit);
  void trim();

  size_t k_ = 0;
  float threshold_ = 0;  // Nothing below it is among the k.
  std::vector<RankedLogit> kept_;
};

// Indices of logits, or -1 if there is no candidate.
struct Pick {
  int drawn = -1;
  int best = -1;
};

// Holds one thread's working memory.
class Sampler {
 public:
  // Tokens must ascend if the request has adjustments.
  Pick pick(const Kernels& kernels, const Logits& logits, const ScoreRequest& request);

 private:
  Logits candidates_of(const Logits& logits, const ScoreRequest& request);
  float top_p_cutoff(const Kernels& kernels, const Logits& candidates, float best, float floor,
                     const ScoreRequest& request);

  struct Weighted {
    uint32_t rank;  // Orders as the logit does.
    float weight;
  };

  std::vector<float> adjusted_;
  std::vector<Weighted> weighted_;
  LargestLogits largest_;
};

// Sums over many logits, with the rounding error of few. Writes each exponential to `out`, unless that is null.
struct Softmax {
  double sum = 0;
  double weighted_sum = 0;

  Softmax(const Kernels& kernels, const Logits& logits, float largest, float temperature, float* out);
  float entropy() const { return static_cast<float>(std::log(sum) - weighted_sum / sum); }
};

}  // namespace stretto::cpu
