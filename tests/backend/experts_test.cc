#include <algorithm>
#include <cmath>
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

  Doubles twin(const Mixture& op) {
    const Floats x = read(op.x);
    const Floats logits = read(op.route.logits);
    const Floats scales = op.route.expert_scale ? read(op.route.expert_scale) : Floats();
    Doubles out(op.out.count, op.out.width);
    if (op.accumulate) std::ranges::copy(read(op.out).values, out.values.begin());
    for (int row = 0; row < x.rows; ++row) {
      std::vector<int> order(logits.cols);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, [&](int a, int b) { return logits(row, a) > logits(row, b); });
      double total = 0;
      for (int rank = 0; rank < (op.route.renormalize ? op.top_k : logits.cols); ++rank)
        total += std::exp(logits(row, order[rank]));
      for (const int chosen : std::span(order).first(op.top_k)) {
        const double weight = std::exp(logits(row, chosen)) / total * (op.route.expert_scale ? scales(0, chosen) : 1);
        const Doubles result = apply(experts_[chosen], x.slice(row, 1));
        for (int col = 0; col < out.cols; ++col) out(row, col) += weight * result(0, col);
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
