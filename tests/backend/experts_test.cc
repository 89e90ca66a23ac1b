#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>

#include "backend/harness.h"

namespace stretto {
namespace {

class ExpertsTest : public BackendTest {
 protected:
  struct Expert {
    TestWeights gate;
    TestWeights up;
    TestWeights down;
  };

  // The ops of a layer.
  struct Mixture : Experts {
    Route route;
    std::span<const Matmul> shared;
  };

  Expert random_expert(int hidden, int inner, const WeightOptions& options, const WeightOptions& down_options) {
    return {random_weights(inner, hidden, options), random_weights(inner, hidden, options),
            random_weights(hidden, inner, down_options)};
  }

  static ExpertSource source_of(const Expert& expert) {
    return {{{expert.up.view}, {expert.gate.view}, Activation::kGeluTanh}, {{expert.down.view}}};
  }

  // Loads a bank, and returns ops on random rows.
  Mixture make_op(int rows, int experts, int top_k, int hidden, int inner, const WeightOptions& options = {},
                  const std::optional<WeightOptions>& down_options = {}) {
    experts_.clear();
    std::vector<ExpertSource> sources;
    sources.reserve(experts);
    for (int i = 0; i < experts; ++i) {
      sources.push_back(
          source_of(experts_.emplace_back(random_expert(hidden, inner, options, down_options.value_or(options)))));
    }
    bank_ = backend().load(sources);
    const Rows x = random_rows(rows, hidden, operand());
    const Rows logits = random_rows(rows, experts);
    auto* choices = reinterpret_cast<ExpertChoice*>(make_rows(rows, top_k * sizeof(ExpertChoice) / sizeof(float)).data);
    return {{.x = x, .choices = choices, .top_k = top_k, .bank = bank_.get(), .out = random_rows(rows, hidden)},
            {.logits = logits, .top_k = top_k, .choices = choices}};
  }

  // Loads a shared MLP, and returns its ops on random rows of its own.
  std::array<Matmul, 2> make_shared(int rows, int hidden, int inner, const WeightOptions& options,
                                    const WeightOptions& down_options) {
    shared_ = random_expert(hidden, inner, options, down_options);
    shared_matrices_ = {backend().load(source_of(shared_).gate_up), backend().load(source_of(shared_).down)};
    const Rows between = make_rows(rows, inner, operand());
    return {{{.x = random_rows(rows, hidden, operand()), .weights = shared_matrices_[0].get(), .out = between},
             {.x = between, .weights = shared_matrices_[1].get(), .out = make_rows(rows, hidden)}}};
  }

  static Doubles apply(const Expert& expert, const Floats& x) {
    const Doubles gates = product(x, expert.gate.values);
    const Doubles ups = product(x, expert.up.values);
    Floats inner(1, ups.cols);
    for (int i = 0; i < ups.cols; ++i)
      inner(0, i) = static_cast<float>(activate(Activation::kGeluTanh, gates(0, i)) * ups(0, i));
    return product(inner, expert.down.values);
  }

  // The indices of `values` from the largest down, the lower first on ties.
  static std::vector<int> ranking(const std::vector<double>& values) {
    std::vector<int> order(values.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int a, int b) { return values[a] > values[b]; });
    return order;
  }

  // Each expert's weight in a row, which is 0 unless the row chooses it.
  std::vector<double> softmax_weights(const Route& op, const Floats& logits, int row) {
    const Floats scales = op.expert_scale ? read(op.expert_scale) : Floats();
    const std::vector<float> own = logits.slice(row, 1).values;
    const std::vector<int> order = ranking({own.begin(), own.end()});
    double total = 0;
    for (int rank = 0; rank < (op.renormalize ? op.top_k : logits.cols); ++rank) total += std::exp(own[order[rank]]);
    std::vector<double> weights(logits.cols);
    for (const int chosen : std::span(order).first(op.top_k)) {
      weights[chosen] = std::exp(own[chosen]) / total * (op.expert_scale ? scales(0, chosen) : 1);
    }
    return weights;
  }

  std::vector<double> sigmoid_weights(const Route& op, const Floats& logits, int row) {
    const SigmoidRouting& rule = op.sigmoid;
    const Floats bias = read(rule.bias);
    const auto score = [&](int at, int expert) { return activate(Activation::kSigmoid, logits(at, expert)); };
    std::vector<double> ranks(logits.cols);
    for (int expert = 0; expert < logits.cols; ++expert) ranks[expert] = score(row, expert) + bias(0, expert);

    if (rule.block_rows > 0) {
      const int first = row - row % rule.block_rows;
      std::vector<double> best = ranks;
      for (int other = first; other < std::min(first + rule.block_rows, logits.rows); ++other) {
        for (int e = 0; e < logits.cols; ++e) best[e] = std::max(best[e], score(other, e) + bias(0, e));
      }
      const std::vector<int> order = ranking(best);
      for (const int dropped : std::span(order).subspan(rule.block_experts)) ranks[dropped] = -INFINITY;
    } else {
      const int size = logits.cols / rule.groups;
      std::vector<double> sums;
      for (int group = 0; group < rule.groups; ++group) {
        std::vector<double> members(ranks.begin() + group * size, ranks.begin() + (group + 1) * size);
        std::ranges::sort(members, std::greater());
        sums.push_back(members[0] + members[1]);
      }
      const std::vector<int> order = ranking(sums);
      for (const int dropped : std::span(order).subspan(rule.top_groups)) {
        std::fill_n(ranks.begin() + dropped * size, size, -INFINITY);
      }
    }

    std::vector<int> chosen = ranking(ranks);
    chosen.resize(op.top_k);
    double total = 0;
    for (const int expert : chosen) total += score(row, expert);
    std::vector<double> weights(logits.cols);
    for (const int expert : chosen) weights[expert] = rule.scale * score(row, expert) / (op.renormalize ? total : 1);
    return weights;
  }

  Doubles twin(const Mixture& op) {
    const Floats x = read(op.x);
    const Floats logits = read(op.route.logits);
    Doubles out(op.out.count, op.out.width);
    if (op.accumulate) std::ranges::copy(read(op.out).values, out.values.begin());
    for (int row = 0; row < x.rows; ++row) {
      const std::vector<double> weights =
          op.route.sigmoid.bias ? sigmoid_weights(op.route, logits, row) : softmax_weights(op.route, logits, row);
      for (int expert = 0; expert < logits.cols; ++expert) {
        if (weights[expert] == 0) continue;
        const Doubles result = apply(experts_[expert], x.slice(row, 1));
        for (int col = 0; col < out.cols; ++col) out(row, col) += weights[expert] * result(0, col);
      }
    }
    return out;
  }

  // Adds the shared MLP of `x` to `out`.
  void add_shared(const Floats& x, Doubles& out) const {
    for (int row = 0; row < x.rows; ++row) {
      const Doubles result = apply(shared_, x.slice(row, 1));
      for (int col = 0; col < out.cols; ++col) out(row, col) += result(0, col);
    }
  }

  // Three matmuls in a row; and the GPU rounds the gated values to BF16, which is like rounding weights.
  static double tolerance(WeightFormat format) { return 2 * matmul_tolerance(on_gpu() ? WeightFormat::kF32 : format); }

  void run(const Mixture& op) {
    backend().route(op.route);
    for (const Matmul& matmul : op.shared) backend().matmul(matmul);
    backend().experts(op);
  }

  void expect_twin(const Mixture& op, WeightFormat format = WeightFormat::kBf16) {
    const Doubles expected = twin(op);
    run(op);
    EXPECT_TRUE(all_close(read(op.out), expected, tolerance(format)));
  }

 private:
  Expert shared_;
  std::array<std::unique_ptr<Matrix>, 2> shared_matrices_;
  std::vector<Expert> experts_;
  std::unique_ptr<ExpertBank> bank_;
};
STRETTO_ON_EVERY_BACKEND(ExpertsTest);

TEST_P(ExpertsTest, MixesTheChosenExperts) {
  expect_twin(make_op(1, 5, 2, 72, 40));
  expect_twin(make_op(3, 4, 4, 136, 72));
  expect_twin(make_op(20, 128, 8, 64, 24));
  expect_twin(make_op(600, 3, 2, 32, 16));
}

TEST_P(ExpertsTest, ScalesAndAccumulatesWithoutRenormalizing) {
  Mixture op = make_op(9, 7, 3, 72, 40);
  op.route.renormalize = false;
  op.route.expert_scale = random_rows(1, 7);
  op.accumulate = true;
  expect_twin(op);
}

TEST_P(ExpertsTest, BreaksTiesByTheLowerIndex) {
  Mixture op = make_op(16, 40, 3, 32, 16);
  Floats logits(16, 40);
  for (float& logit : logits.values) logit = static_cast<float>(uniform_int(8));
  op.route.logits = upload(logits);
  expect_twin(op);
}

TEST_P(ExpertsTest, RoutesBySigmoidWithinTheBestGroups) {
  for (const auto& [experts, groups, top_groups, top_k] :
       {std::array{256, 8, 4, 8}, {8, 4, 2, 2}, {70, 5, 1, 3}, {512, 32, 7, 5}, {6, 1, 1, 6}}) {
    Mixture op = make_op(21, experts, top_k, 32, 16);
    op.route.sigmoid = {.bias = random_rows(1, experts), .scale = 2.5, .groups = groups, .top_groups = top_groups};
    op.route.renormalize = experts != 70;
    expect_twin(op);
  }
}

TEST_P(ExpertsTest, RoutesEachBlockWithinItsBestExperts) {
  for (const auto& [rows, experts, block_rows, block_experts] :
       {std::array{64, 256, 32, 48}, {13, 70, 4, 9}, {70, 12, 35, 4}, {3, 512, 1, 512}}) {
    Mixture op = make_op(rows, experts, 4, 32, 16);
    Floats bias = read(random_rows(1, experts));
    for (float& value : bias.values) value *= 0.05F;  // Or else it alone would choose.
    op.route.sigmoid = {.bias = upload(bias), .block_rows = block_rows, .block_experts = block_experts};
    expect_twin(op);
  }
}

TEST_P(ExpertsTest, SigmoidRoutingBreaksTiesByTheLowerIndex) {
  Mixture op = make_op(16, 40, 3, 32, 16);
  Floats logits(16, 40);
  for (float& logit : logits.values) logit = static_cast<float>(uniform_int(3));
  op.route.logits = upload(logits);
  op.route.sigmoid = {.bias = upload(Floats(1, 40)), .groups = 10, .top_groups = 2};
  expect_twin(op);
  op.route.sigmoid.block_rows = 8;
  op.route.sigmoid.block_experts = 7;
  expect_twin(op);
}

TEST_P(ExpertsTest, ReadsEveryFormat) {
  for (WeightOptions options : every_weight_format()) {
    SCOPED_TRACE(options);
    options.overlapping_rows = options.group_size == 32;
    expect_twin(make_op(11, 4, 2, 256, 128, options), options.format);
  }
}

TEST_P(ExpertsTest, RunsASharedMlpInAnyMixOfFormats) {
  constexpr WeightOptions kInt4{WeightFormat::kAffine4};
  constexpr WeightOptions kInt4By32{WeightFormat::kAffine4, 32, FloatType::kF16};
  constexpr WeightOptions kBf16;
  for (const auto& [up, down, shared_up, shared_down] : {std::array{kBf16, kBf16, kBf16, kBf16},
                                                         {kInt4, kInt4, kInt4By32, kInt4By32},
                                                         {kInt4, kBf16, kInt4, kBf16},
                                                         {kInt4, kInt4, kBf16, kBf16}}) {
    for (const int rows : {1, 70}) {
      SCOPED_TRACE(testing::Message() << rows << " rows, " << up << ", " << down << ", " << shared_up);
      Mixture op = make_op(rows, 5, 2, 192, 64, up, down);
      const std::array shared = make_shared(rows, 192, 128, shared_up, shared_down);
      op.shared = shared;
      Doubles expected(rows, 192);
      add_shared(read(shared[0].x), expected);
      expect_twin(op, up.format);
      EXPECT_TRUE(all_close(read(shared[1].out), expected, tolerance(shared_up.format)));
    }
  }
}

TEST_P(ExpertsTest, AddsASharedMlpToTheSameRows) {
  Mixture op = make_op(9, 7, 3, 70, 40);
  std::array shared = make_shared(9, 70, 36, {}, {});
  shared[1].out = op.out;
  shared[1].accumulate = op.accumulate = true;
  op.shared = shared;
  Doubles expected = twin(op);
  add_shared(read(shared[0].x), expected);
  run(op);
  EXPECT_TRUE(all_close(read(op.out), expected, 2 * tolerance(WeightFormat::kBf16)));
}

// A GPU does such norms in the launch of the sum.
TEST_P(ExpertsTest, NormsThatFollowSeeTheSum) {
  for (const int hidden : {70, 264, 3200}) {
    const Mixture op = make_op(5, 4, 3, hidden, 16);
    const Rows other = random_rows(5, hidden);
    for (const Rows& x : {op.out, other}) {
      const Norm norm{.x = x, .epsilon = 1e-6, .out = make_rows(5, hidden), .residual = op.out};
      run(op);
      backend().norm(norm);
      const Floats together = read(norm.out);
      backend().norm(norm);
      EXPECT_TRUE(same_bits(together, read(norm.out))) << hidden << " wide";
    }
    expect_twin(op);
  }
}

// The four norms that end a layer of Gemma's, after more experts to a row than a GPU fetches at once.
TEST_P(ExpertsTest, AChainOfNormsAfterTheSumHasTheBitsOfSeparateOnes) {
  constexpr int kHidden = 264;
  const Rows weight = random_rows(1, kHidden);
  for (const int rows : {1, 5, 150}) {
    const Mixture op = make_op(rows, 12, 9, kHidden, 16);
    const Floats start = random_floats(rows, kHidden);
    const auto normalize = [&](bool separately) {
      const Rows dense = upload(start);
      const Rows x = upload(start);
      const Rows out = make_rows(rows, kHidden, operand());
      run(op);
      for (const Norm& norm :
           {Norm{.x = dense, .weight = weight, .out = dense},
            Norm{.x = op.out, .weight = weight, .out = dense, .residual = dense},
            Norm{.x = dense, .out = x, .residual = x, .scale = 0.5F}, Norm{.x = x, .weight = weight, .out = out}}) {
        if (separately) run_queued();
        backend().norm(norm);
      }
      return read(out);
    };
    EXPECT_TRUE(same_bits(normalize(false), normalize(true))) << rows << " rows";
  }
}

// The routers favour the first experts, so that the runs have all lengths, and there are more items than SMs.
TEST_P(ExpertsTest, CrowdedExpertsAndASharedMlpDoNotDependOnTheNumberOfRows) {
  const int all_rows = on_gpu() && !brief() ? 1500 : 100;
  for (const WeightFormat format : {WeightFormat::kBf16, WeightFormat::kAffine4, WeightFormat::kFp8}) {
    Mixture whole = make_op(all_rows, 32, 4, 320, 192, {format});
    Floats logits = read(whole.route.logits);
    for (size_t i = 0; i < logits.values.size(); ++i) logits.values[i] -= 0.1F * static_cast<float>(i % logits.cols);
    whole.route.logits = upload(logits);
    const std::array whole_shared = make_shared(all_rows, 320, 256, {format}, {format});
    const auto result = [&](int count) {
      Mixture op = whole;
      std::array shared = whole_shared;
      for (Rows* rows : {&op.x, &op.route.logits, &shared[0].x, &shared[0].out, &shared[1].x}) rows->count = count;
      shared[1].out = op.out = upload(Floats(count, op.out.width));
      shared[1].accumulate = op.accumulate = true;
      op.shared = shared;
      run(op);
      return read(op.out);
    };
    const Floats all = result(all_rows);
    for (const int count : {1, 2, 8, 9, 33, 65, 100, 190, 260, 520, 1100}) {
      if (count > all_rows) break;
      ASSERT_TRUE(same_bits(result(count), all.slice(0, count))) << count << " rows, " << WeightOptions{format};
    }
  }
}

TEST_P(ExpertsTest, RowsDoNotDependOnTheirNumberOrOnThreads) {
  for (const WeightFormat format :
       {WeightFormat::kBf16, WeightFormat::kAffine4, WeightFormat::kFp8, WeightFormat::kNvfp4}) {
    const Mixture whole = make_op(300, 6, 3, 128, 64, {format});
    const auto result = [&](Backend& device, int first, int count) {
      Mixture op = whole;
      op.x = op.x.slice(first, count);
      op.route.logits = op.route.logits.slice(first, count);
      op.out = make_rows(count, op.out.width);
      device.route(op.route);
      device.experts(op);
      return read(op.out);
    };
    const Floats all = result(backend(), 0, 300);
    for (int count = 1; count <= 64; count += count < 33 ? 1 : 31) {
      ASSERT_TRUE(same_bits(result(backend(), count, count), all.slice(count, count)))
          << count << " rows, " << WeightOptions{format};
    }
    if (on_gpu()) continue;
    for (const int threads : {1, 3}) EXPECT_TRUE(same_bits(result(*open(threads), 0, 300), all));
  }
}

}  // namespace
}  // namespace stretto
