#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "backend/harness.h"
#include "base/keyed_random.h"

namespace stretto {
namespace {

constexpr double kImpossible = -std::numeric_limits<double>::infinity();

// Logits reach 20, where F32 steps by 2e-6. MatmulRunner, exponentials and sums over the vocabulary each add a few
// steps, and a belief's temperature may double them.
constexpr double kTolerance = 1e-4;

// The rows of the head that `values` leaves possible, by falling value and then by rising index.
std::vector<int> ranking(const std::vector<double>& values, size_t limit) {
  std::vector<int> order;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] > kImpossible) order.push_back(static_cast<int>(i));
  }
  const auto before = [&](int a, int b) { return values[a] != values[b] ? values[a] > values[b] : a < b; };
  if (limit < order.size()) {
    std::ranges::nth_element(order, order.begin() + static_cast<ptrdiff_t>(limit), before);
    order.resize(limit);
  }
  std::ranges::sort(order, before);
  return order;
}

std::vector<double> softmax(const std::vector<double>& values, double temperature) {
  const double top = std::ranges::max(values);
  std::vector<double> p;
  p.reserve(values.size());
  for (const double value : values) p.push_back(std::exp((value - top) / temperature));
  const double total = std::accumulate(p.begin(), p.end(), 0.0);
  for (double& share : p) share /= total;
  return p;
}

std::vector<double> keep_largest(const std::vector<double>& values, int count) {
  std::vector<double> kept(values.size(), kImpossible);
  for (const int i : ranking(values, count)) kept[i] = values[i];
  return kept;
}

std::vector<double> twin_candidates(std::vector<double> z, const ScoreRequest& request) {
  for (const auto& [token, bias, repetition, penalty] : request.adjustments) {
    const double biased = z[token] + bias;
    z[token] = (biased > 0 ? biased / repetition : biased * repetition) - penalty;
  }
  for (size_t token = 0; token < z.size() && !request.allowed.empty(); ++token) {
    if ((request.allowed[token / 32] >> token % 32 & 1) == 0) z[token] = kImpossible;
  }
  if (request.excluded != kNoToken) z[request.excluded] = kImpossible;
  return z;
}

int twin_draw(std::vector<double> candidates, const ScoreRequest& request, const std::vector<Token>& ids) {
  const auto drop_below = [&](double floor) {
    std::ranges::replace_if(
        candidates, [&](double value) { return value < floor; }, kImpossible);
  };
  if (request.top_k > 0) drop_below(candidates[ranking(candidates, request.top_k).back()]);
  if (request.top_p < 1) {
    const std::vector<double> p = softmax(candidates, request.temperature);
    double share = 0;
    for (const int i : ranking(candidates, candidates.size())) {
      if ((share += p[i]) < request.top_p) continue;
      drop_below(candidates[i]);
      break;
    }
  }
  drop_below(std::ranges::max(candidates) + request.temperature * std::log(request.min_p));
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (candidates[i] == kImpossible) continue;
    candidates[i] = candidates[i] / request.temperature + request.noise_weight * gumbel(request.key, ids[i]);
  }
  return ranking(candidates, 1)[0];
}

// The bits of everything that was asked for.
std::vector<uint32_t> bits(const Score& score, const ScoreRequest& request) {
  std::vector<uint32_t> all;
  const auto add = [&](auto... values) { (all.push_back(std::bit_cast<uint32_t>(values)), ...); };
  add(score.token, score.logprob, score.best, score.best_logprob);
  if (request.belief_temperature > 0) add(score.probability, score.best_probability, score.entropy);
  for (int i = 0; i < request.alternatives; ++i) add(score.alternatives[i].token, score.alternatives[i].logprob);
  return all;
}

class ScoringTest : public BackendTest {
 protected:
  void use_head(TestWeights weights) {
    weights_ = std::move(weights);
    head_ = backend().load(MatrixSource{.parts = {weights_.view}});
    ids_.resize(weights_.view.rows);
    std::iota(ids_.begin(), ids_.end(), 0);
    op_ = {.head = head_.get()};
  }

  // One row for each request, with logits of the given standard deviation.
  void make_hidden(float spread) {
    const int rows = static_cast<int>(requests_.size());
    op_.hidden = random_rows(rows, head_->inputs(), operand(), spread);
    soft_embeddings_ = make_rows(rows, head_->inputs());
    for (int row = 0; row < rows; ++row) {
      requests_[row].key = position_key(uniform_int(1 << 30), row, 0);
      if (requests_[row].belief_temperature > 0 && row % 5 != 4) {
        requests_[row].soft_embedding = reinterpret_cast<float*>(soft_embeddings_.slice(row, 1).data);
      }
    }
  }

  // Every field alone, and mixtures.
  void ask_for_everything() {
    const int size = head_->outputs();
    allowed_.resize((size + 31) / 32);
    for (uint32_t& word : allowed_) word = mix(uniform_int(1 << 30));
    few_allowed_.assign(allowed_.size(), 0);
    for (const int token : {5, size / 2, size - 1}) few_allowed_[token / 32] |= 1U << token % 32;
    adjustments_.clear();
    for (Token token = 0; token < size; token += token < 40 ? 1 : 1 + uniform_int(size / 30)) {
      adjustments_.push_back({token, uniform(-4, 12), uniform(0.8F, 1.5F), uniform(-1, 2)});
    }
    requests_ = {
        {},
        {.alternatives = kMaxAlternatives},
        {.adjustments = adjustments_, .alternatives = 1},
        {.allowed = few_allowed_, .excluded = 5},
        {.temperature = 1},
        {.temperature = 0.05F, .top_p = 0.99F},
        {.temperature = 2, .noise_weight = 0.5F},
        {.temperature = 2, .top_p = 0.5F, .noise_weight = 0},
        {.temperature = 9, .top_k = 1},
        {.temperature = 9, .top_k = 40},
        {.temperature = 9, .top_k = size / 3},
        {.temperature = 3, .top_k = size + 7},
        {.temperature = 1, .top_p = 0.9F},
        {.temperature = 3, .top_p = 0.1F},
        {.temperature = 3, .top_p = 1e-6F},
        {.temperature = 3, .min_p = 0.3F},
        {.temperature = 4, .top_k = 20, .top_p = 0.4F},
        {.allowed = few_allowed_, .temperature = 5, .top_k = 50, .top_p = 0.95F},
        {.adjustments = adjustments_, .allowed = allowed_, .temperature = 2, .top_p = 0.6F, .min_p = 0.01F},
        {.adjustments = adjustments_, .allowed = allowed_, .temperature = 3, .top_k = 9, .alternatives = 3},
        {.temperature = 0.8F, .belief_temperature = 0.8F},
        {.allowed = allowed_, .belief_temperature = 1.5F, .alternatives = 5},
        {.temperature = 6, .belief_temperature = 0.5F, .belief_top_k = 64},
        {.temperature = 6, .belief_temperature = 1, .belief_top_k = 1},
        {.adjustments = adjustments_, .allowed = allowed_, .belief_temperature = 2, .belief_top_k = 30},
        {.allowed = allowed_, .temperature = 6, .top_k = 9, .top_p = 0.7F, .belief_temperature = 1, .belief_top_k = 40},
        {.temperature = 6, .belief_temperature = 4, .belief_top_k = size / 2},
        {.temperature = 1, .belief_temperature = 1, .belief_top_k = size},
    };
  }

  void drop_constraints() {
    std::erase_if(requests_, [](const ScoreRequest& r) { return !r.adjustments.empty() || !r.allowed.empty(); });
  }

  void queue(int first, int count) {
    Scoring op = op_;
    op.hidden = op.hidden.slice(first, count);
    op.requests = std::span(requests_).subspan(first, count);
    op.first_score = first;
    backend().score(op);
  }

  std::vector<Score> finish() {
    const std::span<const Score> scores = run_queued();
    return {scores.begin(), scores.end()};
  }

  std::vector<Score> run() {
    queue(0, op_.hidden.count);
    return finish();
  }

  Doubles twin_logits() {
    Doubles z = product(read(op_.hidden), weights_.values);
    for (double& value : z.values) value = op_.soft_cap > 0 ? op_.soft_cap * std::tanh(value / op_.soft_cap) : value;
    return z;
  }

  void expect_twin(const Doubles& logits) {
    const std::vector<Score> scores = run();
    ASSERT_EQ(scores.size(), requests_.size());
    for (int row = 0; row < logits.rows; ++row) {
      SCOPED_TRACE(testing::Message() << "row " << row << " of a head of " << logits.cols);
      expect_row(scores[row], row, logits.slice(row, 1).values);
    }
  }

  Scoring op_;
  std::vector<ScoreRequest> requests_;
  std::vector<Token> ids_;
  Rows soft_embeddings_;

 private:
  void expect_row(const Score& score, int row, const std::vector<double>& z) {
    const ScoreRequest& request = requests_[row];
    const bool bounded = request.belief_temperature > 0 && request.belief_top_k > 0;
    const std::vector<double> believed = bounded ? keep_largest(z, request.belief_top_k) : z;
    const std::vector<double> candidates = twin_candidates(believed, request);
    const int best = ranking(candidates, 1).at(0);
    const int pick = request.temperature > 0 ? twin_draw(candidates, request, ids_) : best;
    const std::vector<double> shares = softmax(z, 1);
    EXPECT_EQ(score.best, ids_[best]);
    EXPECT_EQ(score.token, ids_[pick]);
    EXPECT_NEAR(score.best_logprob, std::log(shares[best]), kTolerance);
    EXPECT_NEAR(score.logprob, std::log(shares[pick]), kTolerance);
    const Alternative* alternative = score.alternatives;
    for (const int i : ranking(z, request.alternatives)) {
      EXPECT_EQ(alternative->token, ids_[i]);
      EXPECT_NEAR(alternative++->logprob, std::log(shares[i]), kTolerance);
    }
    if (request.belief_temperature == 0) return;

    const std::vector<double> p = softmax(believed, request.belief_temperature);
    double entropy = 0;
    Doubles embedding(1, weights_.values.cols);
    for (int i = 0; i < weights_.values.rows; ++i) {
      if (p[i] == 0) continue;
      entropy -= p[i] * std::log(p[i]);
      for (int col = 0; col < embedding.cols; ++col) embedding(0, col) += p[i] * weights_.values(i, col);
    }
    EXPECT_NEAR(score.probability, p[pick], kTolerance * p[pick]);
    EXPECT_NEAR(score.best_probability, p[best], kTolerance * p[best]);
    EXPECT_NEAR(score.entropy, entropy, kTolerance);
    if (request.soft_embedding == nullptr) return;
    // A mean of weights below 2 / sqrt(cols). A GPU rounds both them and p to BF16.
    const double tolerance = (on_gpu() ? 0x1p-7 : kTolerance) * 2 / std::sqrt(embedding.cols);
    EXPECT_TRUE(all_close(read(soft_embeddings_.slice(row, 1)), embedding, tolerance));
  }

  TestWeights weights_;
  std::unique_ptr<Matrix> head_;
  std::vector<uint32_t> allowed_;
  std::vector<uint32_t> few_allowed_;
  std::vector<Adjustment> adjustments_;
};
STRETTO_ON_EVERY_BACKEND(ScoringTest);

TEST_P(ScoringTest, EveryFieldMatchesTwin) {
  for (const auto& [size, width] : {std::pair(192, 72), {1024, 328}, {5003, 64}, {49152, 32}, {151936, 16}}) {
    use_head(random_weights(size, width));
    op_.soft_cap = size % 3 == 0 ? 12 : 0;
    ask_for_everything();
    make_hidden(3);
    expect_twin(twin_logits());
  }
}

// A filter that keeps a token too many or too few shows only in the rare draw that lands on it.
TEST_P(ScoringTest, FiltersCutAtTheRightToken) {
  use_head(random_weights(300, 64));
  for (int row = 0; row < 600; ++row) {
    requests_.push_back({.temperature = 2,
                         .top_k = row % 2 == 0 ? 0 : 1 + uniform_int(12),
                         .top_p = row % 3 == 0 ? 1 : uniform(0.01F, 0.6F),
                         .min_p = row % 5 == 0 ? uniform(0.2F, 0.9F) : 0,
                         .noise_weight = 8});
  }
  make_hidden(2);
  expect_twin(twin_logits());
}

TEST_P(ScoringTest, ExcludedTokenYieldsToTheRunnerUp) {
  use_head(random_weights(5003, 32));
  requests_ = {{}, {.temperature = 0.1F}, {.belief_temperature = 1, .belief_top_k = 2}};
  make_hidden(3);
  const std::vector<Score> scores = run();
  for (size_t row = 0; row < scores.size(); ++row) requests_[row].excluded = scores[row].best;
  expect_twin(twin_logits());
}

TEST_P(ScoringTest, LowerIdWinsTies) {
  constexpr int kDistinct = 37;
  TestWeights weights = random_weights(6000, 32);
  std::vector<uint16_t> codes;
  for (int row = 0; row < weights.values.rows; ++row) {
    for (int col = 0; col < weights.values.cols; ++col) {
      weights.values(row, col) = weights.values(row % kDistinct, col);
      codes.push_back(std::bit_cast<uint32_t>(weights.values(row, col)) >> 16);
    }
  }
  weights.view.values = {reinterpret_cast<const std::byte*>(codes.data()), weights.values.cols * sizeof(uint16_t)};
  use_head(std::move(weights));
  ask_for_everything();
  make_hidden(3);
  expect_twin(twin_logits());
}

TEST_P(ScoringTest, SoftEmbeddingReadsEveryFormat) {
  for (const WeightFormat format : {WeightFormat::kF16, WeightFormat::kF32, WeightFormat::kAffine4,
                                    WeightFormat::kAffine8, WeightFormat::kFp8, WeightFormat::kNvfp4}) {
    SCOPED_TRACE(static_cast<int>(format));
    const TestWeights weights = random_weights(1100, 192, {.format = format});
    use_head(weights);
    requests_ = {{.belief_temperature = 0.5F}, {.belief_temperature = 2}, {.belief_temperature = 1, .belief_top_k = 1}};
    make_hidden(3);
    const Doubles z = twin_logits();
    run();
    Doubles expected(z.rows, weights.values.cols);
    for (int row = 0; row < z.rows; ++row) {
      const int count = requests_[row].belief_top_k > 0 ? requests_[row].belief_top_k : z.cols;
      const std::vector<double> p =
          softmax(keep_largest(z.slice(row, 1).values, count), requests_[row].belief_temperature);
      for (int i = 0; i < z.cols; ++i) {
        for (int col = 0; col < expected.cols; ++col) expected(row, col) += p[i] * weights.values(i, col);
      }
    }
    // MatmulRunner may round these weights, or the activations to 8 bits, which moves p by a few percent; weights reach
    // 0.2. A misread weight would be off by about 0.07.
    EXPECT_TRUE(all_close(read(soft_embeddings_), expected, 0.01));
  }
}

TEST_P(ScoringTest, ReducedVocabularyAnswersInTokenIds) {
  use_head(random_weights(1024, 64));
  for (Token& id : ids_) id = 3 * id + uniform_int(3);
  op_.token_ids = upload(ids_);
  ask_for_everything();
  drop_constraints();
  make_hidden(3);
  expect_twin(twin_logits());
}

TEST_P(ScoringTest, ShortlistLeavesOnlyTheBestClusters) {
  constexpr int kClusters = 90;
  constexpr int kMembers = 24;
  use_head(random_weights(kClusters * kMembers, 72));
  op_.soft_cap = 12;
  ask_for_everything();
  std::erase_if(requests_, [](const ScoreRequest& request) { return !request.allowed.empty(); });
  make_hidden(3);
  std::vector<Token> members = ids_;
  for (int i = 1; i < kClusters * kMembers; ++i) std::swap(members[i], members[uniform_int(i + 1)]);
  const Floats cluster_scores = random_floats(op_.hidden.count, kClusters);
  op_.shortlist = {upload(cluster_scores), 7, upload(members)};
  Doubles z = twin_logits();
  for (int row = 0; row < z.rows; ++row) {
    const std::vector<float> scores = cluster_scores.slice(row, 1).values;
    const std::vector<double> kept = keep_largest({scores.begin(), scores.end()}, op_.shortlist.top_clusters);
    for (int i = 0; i < z.cols; ++i) {
      if (kept[i / kMembers] == kImpossible) z(row, members[i]) = kImpossible;
    }
  }
  expect_twin(z);
}

TEST_P(ScoringTest, OtherRowsChangeNoBit) {
  use_head(random_weights(9001, 136));
  op_.soft_cap = 30;
  ask_for_everything();
  const std::vector<ScoreRequest> kinds = requests_;
  while (requests_.size() < 270) requests_.insert(requests_.end(), kinds.begin(), kinds.end());
  make_hidden(3);
  const std::vector<Score> together = run();
  const Floats embeddings = read(soft_embeddings_);

  const int rows = op_.hidden.count;
  const int singles = static_cast<int>(kinds.size());
  for (int row = 0; row < singles; ++row) queue(row, 1);
  queue(singles + 33, rows - singles - 33);
  queue(singles, 33);
  const std::vector<Score> apart = finish();
  ASSERT_EQ(apart.size(), together.size());
  for (int row = 0; row < rows; ++row) {
    EXPECT_EQ(bits(apart[row], requests_[row]), bits(together[row], requests_[row])) << "row " << row;
  }
  EXPECT_TRUE(same_bits(read(soft_embeddings_), embeddings));
}

TEST_P(ScoringTest, RequestChangesNoBitOfALogprob) {
  use_head(random_weights(9001, 32));
  ask_for_everything();
  for (ScoreRequest& request : requests_) request.alternatives = 4;
  requests_[0].alternatives = 0;
  make_hidden(3);
  op_.hidden = upload(read(op_.hidden.repeated(op_.hidden.count)), operand());
  const std::vector<Score> scores = run();
  for (size_t row = 1; row < scores.size(); ++row) {
    EXPECT_EQ(scores[row].alternatives[0].logprob, scores[0].logprob) << "row " << row;
    if (scores[row].token == scores[0].token) {
      EXPECT_EQ(scores[row].logprob, scores[0].logprob) << "row " << row;
    }
  }
}

TEST_P(ScoringTest, SamplingFollowsTheSoftmax) {
  constexpr int kDraws = 20000;
  constexpr int kTokens = 192;
  use_head(random_weights(kTokens, 32));
  requests_.assign(kDraws, {.temperature = 0.8F});
  make_hidden(0.8F);
  op_.hidden = upload(read(op_.hidden.repeated(kDraws)), operand());
  for (int row = 0; row < kDraws; ++row) requests_[row].key = position_key(7, row, 0);
  std::vector<int> counts(kTokens);
  for (const Score& score : run()) ++counts.at(score.token);

  op_.hidden.count = 1;
  const std::vector<double> p = softmax(twin_logits().values, 0.8);
  double chi_square = 0;
  for (int token = 0; token < kTokens; ++token) {
    chi_square += std::pow(counts[token] - kDraws * p[token], 2) / (kDraws * p[token]);
  }
  // Four standard deviations either side of the mean, for 191 degrees of freedom.
  EXPECT_NEAR(chi_square, kTokens - 1, 4 * std::sqrt(2 * (kTokens - 1)));
}

}  // namespace
}  // namespace stretto
