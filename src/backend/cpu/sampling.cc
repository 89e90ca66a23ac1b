#include "backend/cpu/sampling.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numbers>

#include "base/keyed_random.h"

namespace stretto::cpu {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr int kSumBlock = 1024;

constexpr auto kRanksHigher = [](const RankedLogit& a, const RankedLogit& b) {
  return a.z != b.z ? a.z > b.z : a.token < b.token;
};

// Calls visit(index) for each x that is at least `threshold`, which it may raise.
template <class Visit>
void for_each_at_least(const Kernels& kernels, const float* x, int size, const float& threshold, const Visit& visit) {
  for (int index = 0; index < size; ++index) {
    if (!(x[index] >= threshold)) index = kernels.find_at_least(x, index, size, threshold);
    if (index < size) visit(index);
  }
}

// Keeps 1 / temperature finite.
float inverse_of(float temperature) { return std::min(1 / temperature, std::numeric_limits<float>::max()); }

uint32_t rank_of(float value) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.0F);  // Adding 0 merges the two zeros.
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

float value_of(uint32_t rank) { return std::bit_cast<float>(rank >> 31 != 0 ? rank & 0x7FFFFFFF : ~rank); }

// A bound on gumbel(key, token) that takes no logarithm: -log(-log(u)) is at most -log(1 - u).
float gumbel_bound(uint64_t key, Token token) {
  return static_cast<float>(std::countl_one(mix(key + token)) + 1) * std::numbers::ln2_v<float> + 0.01F;
}

int draw(const Kernels& kernels, const Logits& candidates, int best, float floor, const ScoreRequest& request) {
  const float largest = candidates.z[best];
  const auto tempered = [&](int index) { return (candidates.z[index] - largest) / request.temperature; };
  const float weight = request.noise_weight;
  int drawn = best;
  float drawn_score = weight * gumbel(request.key, candidates.token(best));
  const float reach = (drawn_score - weight * kMaxGumbel) * request.temperature;
  floor = std::max(floor, std::nextafter(largest + reach, kLowest));
  for_each_at_least(kernels, candidates.z, candidates.size, floor, [&](int index) {
    const Token token = candidates.token(index);
    if (tempered(index) + weight * gumbel_bound(request.key, token) < drawn_score) return;
    const float score = tempered(index) + weight * gumbel(request.key, token);
    if (score > drawn_score || (score == drawn_score && token < candidates.token(drawn))) {
      drawn = index;
      drawn_score = score;
    }
  });
  return drawn;
}

}  // namespace

void LargestLogits::reset(int k) {
  k_ = k;
  threshold_ = kLowest;
  kept_.clear();
}

void LargestLogits::offer(const Kernels& kernels, const float* z, int size, int first_index, const Token* tokens) {
  if (k_ == 0) return;
  for_each_at_least(kernels, z, size, threshold_, [&](int i) {
    const int index = first_index + i;
    add({z[i], tokens != nullptr ? tokens[index] : index, index});
  });
}

void LargestLogits::merge(const LargestLogits& other) {
  for (const RankedLogit& logit : other.kept_) {
    if (logit.z >= threshold_) add(logit);
  }
}

std::span<const RankedLogit> LargestLogits::sorted() {
  if (kept_.size() > k_) trim();
  std::sort(kept_.begin(), kept_.end(), kRanksHigher);
  return kept_;
}

void LargestLogits::add(const RankedLogit& logit) {
  kept_.push_back(logit);
  if (kept_.size() >= 2 * k_) trim();
}

void LargestLogits::trim() {
  std::nth_element(kept_.begin(), kept_.begin() + static_cast<ptrdiff_t>(k_) - 1, kept_.end(), kRanksHigher);
  kept_.resize(k_);
  threshold_ = kept_.back().z;
}

Softmax::Softmax(const Kernels& kernels, const Logits& logits, float largest, float temperature, float* out) {
  for (int first = 0; first < logits.size; first += kSumBlock) {
    const Exponentials block = kernels.exponentiate(logits.z + first, std::min(kSumBlock, logits.size - first), largest,
                                                    inverse_of(temperature), out != nullptr ? out + first : nullptr);
    sum += block.sum;
    weighted_sum += block.weighted_sum;
  }
}

Logits Sampler::candidates_of(const Logits& logits, const ScoreRequest& request) {
  if (request.adjustments.empty() && request.allowed.empty() && request.excluded == kNoToken) return logits;
  adjusted_.assign(logits.z, logits.z + logits.size);
  const auto find = [&](Token token) -> float* {
    const auto index = logits.tokens != nullptr
                           ? std::lower_bound(logits.tokens, logits.tokens + logits.size, token) - logits.tokens
                           : ptrdiff_t{token};
    return index >= 0 && index < logits.size && logits.token(index) == token ? &adjusted_[index] : nullptr;
  };
  for (const Adjustment& adjustment : request.adjustments) {
    if (float* z = find(adjustment.token)) {
      *z += adjustment.bias;
      *z = (*z > 0 ? *z / adjustment.repetition : *z * adjustment.repetition) - adjustment.penalty;
    }
  }
  if (float* z = find(request.excluded)) *z = -INFINITY;
  for (int index = 0; index < logits.size && !request.allowed.empty(); ++index) {
    const auto token = static_cast<size_t>(logits.token(index));
    const bool allowed = token / 32 < request.allowed.size() && (request.allowed[token / 32] >> token % 32 & 1) != 0;
    adjusted_[index] = allowed ? adjusted_[index] : -INFINITY;
  }
  return {adjusted_.data(), logits.size, logits.tokens};
}

// The largest logit that, with those above it, holds top_p of the weight at or above `floor`. It is found digit by
// digit, without sorting.
float Sampler::top_p_cutoff(const Kernels& kernels, const Logits& candidates, float best, float floor,
                            const ScoreRequest& request) {
  constexpr int kDigitBits = 8;
  constexpr uint32_t kDigits = 1 << kDigitBits;

  double total = 0;
  if (floor == kLowest) {
    total = Softmax(kernels, candidates, best, request.temperature, nullptr).sum;
    // Even all of the candidates below this hold less than the share that is dropped.
    const double negligible = (1 - request.top_p) * total / (2.0 * candidates.size);
    floor = std::nextafter(best + request.temperature * static_cast<float>(std::log(negligible)), kLowest);
  }
  weighted_.clear();
  double gathered = 0;
  const float inverse = inverse_of(request.temperature);
  for_each_at_least(kernels, candidates.z, candidates.size, floor, [&](int index) {
    weighted_.push_back({rank_of(candidates.z[index]), std::exp((candidates.z[index] - best) * inverse)});
    gathered += weighted_.back().weight;
  });

  double wanted = request.top_p * (total > 0 ? total : gathered);
  for (int shift = 32 - kDigitBits; shift >= 0 && weighted_.size() > 1; shift -= kDigitBits) {
    const auto digit_of = [&](const Weighted& entry) { return entry.rank >> shift & (kDigits - 1); };
    double weights[kDigits] = {};
    uint32_t lowest = kDigits;
    for (const Weighted& entry : weighted_) {
      weights[digit_of(entry)] += entry.weight;
      lowest = std::min(lowest, digit_of(entry));
    }
    uint32_t digit = kDigits - 1;
    for (; digit > lowest && (weights[digit] == 0 || weights[digit] < wanted); --digit) wanted -= weights[digit];
    std::erase_if(weighted_, [&](const Weighted& entry) { return digit_of(entry) != digit; });
  }
  return weighted_.empty() ? best : value_of(weighted_.front().rank);
}

Pick Sampler::pick(const Kernels& kernels, const Logits& logits, const ScoreRequest& request) {
  const Logits candidates = candidates_of(logits, request);
  const float largest = std::max(kernels.largest(candidates.z, candidates.size), kLowest);
  int best = -1;
  for_each_at_least(kernels, candidates.z, candidates.size, largest, [&](int index) {
    if (best < 0 || candidates.token(index) < candidates.token(best)) best = index;
  });
  if (best < 0 || request.temperature <= 0) return {best, best};

  float floor = kLowest;
  if (request.top_k > 0 && request.top_k < candidates.size) {
    largest_.reset(request.top_k);
    largest_.offer(kernels, candidates.z, candidates.size, 0, nullptr);
    floor = largest_.sorted().back().z;
  }
  if (request.top_p < 1) floor = top_p_cutoff(kernels, candidates, largest, floor, request);
  if (request.min_p > 0) floor = std::max(floor, largest + request.temperature * std::log(request.min_p));
  return {draw(kernels, candidates, best, floor, request), best};
}

}  // namespace stretto::cpu
