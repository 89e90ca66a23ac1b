#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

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

  // The two ops of a layer, which share their choices.
  struct Mixture : Experts {
    Route route;
  };

  // Loads a bank, and returns ops on random rows.
  Mixture make_op(int rows, int experts, int top_k, int hidden, int inner, const WeightOptions& options = {}) {
    experts_.clear();
    std::vector<ExpertSource> sources;
    for (int i = 0; i < experts; ++i) {
      const Expert& expert =
          experts_.emplace_back(Expert{random_weights(inner, hidden, options), random_weights(inner, hidden, options),
                                       random_weights(hidden, inner, options)});
      sources.push_back({{{expert.up.view}, {expert.gate.view}, Activation::kGeluTanh}, {{expert.down.view}}});
    }
    bank_ = backend().load(sources);
    const Rows x = random_rows(rows, hidden, operand());
    const Rows logits = random_rows(rows, experts);
    auto* choices = reinterpret_cast<ExpertChoice*>(make_rows(rows, top_k * sizeof(ExpertChoice) / sizeof(float)).data);
    return {{.x = x, .choices = choices, .top_k = top_k, .bank = bank_.get(), .out = random_rows(rows, hidden)},
            {.logits = logits, .top_k = top_k, .choices = choices}};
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

  void expect_twin(const Mixture& op, WeightFormat format = WeightFormat::kBf16) {
    const Doubles expected = twin(op);
    backend().route(op.route);
    backend().experts(op);
    // Three matmuls in a row; and the GPU rounds the gated values to BF16, which is like rounding weights.
    EXPECT_TRUE(all_close(read(op.out), expected, 2 * matmul_tolerance(on_gpu() ? WeightFormat::kF32 : format)));
  }

 private:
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
