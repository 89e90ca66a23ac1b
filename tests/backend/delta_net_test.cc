#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "backend/harness.h"

namespace stretto {
namespace {

constexpr DeltaNetShape kShapes[] = {{2, 4, 32, 32, 4}, {1, 3, 128, 128, 4}, {2, 2, 96, 64, 1}, {1, 1, 256, 160, 8}};

// The next rows of one sequence: `picks` are rows of the layer's inputs.
struct Step {
  std::byte* state = nullptr;
  std::vector<int> picks;
  int replay = 0;
  int settled = 0;
};

std::vector<int> range(int first, int count) {
  std::vector<int> rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

Floats pick_rows(const Floats& table, const std::vector<int>& picks) {
  Floats picked(static_cast<int>(picks.size()), table.cols);
  for (int row = 0; row < picked.rows; ++row) std::ranges::copy(table.slice(picks[row], 1).values, &picked(row, 0));
  return picked;
}

void scale_to_length(double* x, int size, double length) {
  const double factor = length / std::sqrt(std::inner_product(x, x + size, x, 0.0) + 1e-6);
  for (int i = 0; i < size; ++i) x[i] *= factor;
}

class DeltaNetTest : public BackendTest {
 protected:
  void make_layer(const DeltaNetShape& shape, int rows) {
    shape_ = shape;
    qkv_ = random_floats(rows, shape.channels());
    a_ = random_floats(rows, shape.value_heads);
    b_ = random_floats(rows, shape.value_heads);
    a_(rows / 2, 0) = 100;  // exp() of this overflows, which softplus must not.
    conv_weights_ = random_floats(shape.channels(), shape.conv_size, 0.5F);
    a_log_ = Floats(1, shape.value_heads);
    for (float& value : a_log_.values) value = uniform(-4, -1);
    dt_bias_ = random_floats(1, shape.value_heads);
  }

  // Of two layers. The op works on the second, and the first holds NaN.
  std::byte* new_state() {
    const size_t bytes = backend().delta_net_layer_bytes(shape_);
    std::byte* state = allocate(2 * bytes);
    backend().zero(state + bytes, bytes);
    return state;
  }

  Floats run(const std::vector<Step>& steps) {
    std::vector<DeltaNetSegment> segments;
    std::vector<int> picks;
    for (const Step& step : steps) {
      segments.push_back(
          {step.state, static_cast<int>(picks.size()), static_cast<int>(step.picks.size()), step.replay, step.settled});
      picks.insert(picks.end(), step.picks.begin(), step.picks.end());
    }
    const DeltaNet op{.shape = shape_,
                      .segments = upload(segments),
                      .layer_offset = backend().delta_net_layer_bytes(shape_),
                      .qkv = upload(pick_rows(qkv_, picks)),
                      .a = upload(pick_rows(a_, picks)),
                      .b = upload(pick_rows(b_, picks)),
                      .conv_weights = upload(conv_weights_),
                      .a_log = upload(a_log_),
                      .dt_bias = upload(dt_bias_),
                      .out = make_rows(static_cast<int>(picks.size()), shape_.value_heads * shape_.value_size)};
    backend().delta_net(op);
    return read(op.out);
  }

  Floats run_settled(int first, int count) { return run({{new_state(), range(first, count), 0, count}}); }

  Doubles twin() const {
    const auto [key_heads, value_heads, key_size, value_size, conv_size] = shape_;
    Doubles out(qkv_.rows, value_heads * value_size);
    Doubles state(value_heads * value_size, key_size);
    for (int row = 0; row < qkv_.rows; ++row) {
      std::vector<double> x(shape_.channels());
      for (int channel = 0; channel < shape_.channels(); ++channel) {
        for (int back = 0; back < conv_size && back <= row; ++back) {
          x[channel] += static_cast<double>(conv_weights_(channel, conv_size - 1 - back)) * qkv_(row - back, channel);
        }
        x[channel] = activate(Activation::kSilu, x[channel]);
      }
      for (int head = 0; head < 2 * key_heads; ++head) {
        scale_to_length(&x[head * key_size], key_size, head < key_heads ? 1 / std::sqrt(key_size) : 1);
      }
      for (int output = 0; output < out.cols; ++output) {
        const int head = output / value_size;
        const double* q = &x[head * key_heads / value_heads * key_size];
        const double* k = q + key_heads * key_size;
        const double softplus = std::log1p(std::exp(static_cast<double>(a_(row, head)) + dt_bias_(0, head)));
        const double decay = std::exp(-std::exp(static_cast<double>(a_log_(0, head))) * softplus);
        double* s = &state(output, 0);
        for (int i = 0; i < key_size; ++i) s[i] *= decay;
        const double change = activate(Activation::kSigmoid, b_(row, head)) *
                              (x[2 * key_heads * key_size + output] - std::inner_product(s, s + key_size, k, 0.0));
        for (int i = 0; i < key_size; ++i) s[i] += change * k[i];
        out(row, output) = std::inner_product(s, s + key_size, q, 0.0);
      }
    }
    return out;
  }

 private:
  DeltaNetShape shape_;
  Floats qkv_, a_, b_, conv_weights_, a_log_, dt_bias_;
};
STRETTO_ON_EVERY_BACKEND(DeltaNetTest);

TEST_P(DeltaNetTest, MatchesTwin) {
  for (const DeltaNetShape& shape : kShapes) {
    make_layer(shape, 75);
    // All in F32, with results below 1. The state contracts, so the roundoffs of a few dozen rows add up at most.
    EXPECT_TRUE(all_close(run_settled(0, 75), twin(), 64 * 0x1p-24)) << "key size " << shape.key_size;
  }
}

TEST_P(DeltaNetTest, ChunkingChangesNoBit) {
  for (const DeltaNetShape& shape : kShapes) {
    make_layer(shape, 70);
    const Floats whole = run_settled(0, 70);
    std::byte* state = new_state();
    int first = 0;
    for (const int count : {1, 1, 2, 41, 1, 7, 17}) {
      ASSERT_TRUE(same_bits(run({{state, range(first, count), 0, count}}), whole.slice(first, count))) << first;
      first += count;
    }
  }
}

TEST_P(DeltaNetTest, RejectedRowsLeaveNoTrace) {
  struct Round {
    int settled, kept, rejected;
  };
  constexpr Round kRounds[] = {
      {0, 2, 3}, {1, 0, 4}, {0, 0, 1}, {1, kMaxTentativeRows, 0}, {0, 1, kMaxTentativeRows - 1}, {9, 5, 2},
      {1, 0, 0}, {0, 3, 0}, {2, 1, 1}};
  constexpr int kLength = 58;
  for (const DeltaNetShape& shape : kShapes) {
    make_layer(shape, kLength);
    const Floats whole = run_settled(0, kLength);
    Step step{.state = new_state()};
    int first = 0;
    for (const auto& [settled, kept, rejected] : kRounds) {
      step.picks = range(first, settled + kept);
      for (int i = 0; i < rejected; ++i) step.picks.push_back(uniform_int(kLength));
      step.settled = settled;
      ASSERT_TRUE(same_bits(run({step}).slice(0, settled + kept), whole.slice(first, settled + kept)))
          << "key size " << shape.key_size << ", from row " << first;
      step.replay = kept;
      first += settled + kept;
    }
  }
}

TEST_P(DeltaNetTest, BatchingChangesNoBit) {
  for (const DeltaNetShape& shape : kShapes) {
    make_layer(shape, 60);
    std::byte* states[] = {new_state(), new_state(), new_state()};
    run({{states[0], range(0, 6), 0, 2}, {states[1], range(10, 1), 0, 1}});
    const Floats batched =
        run({{states[2], range(20, 40), 0, 40}, {states[0], range(5, 4), 3, 1}, {states[1], range(11, 1), 0, 1}});
    EXPECT_TRUE(same_bits(batched.slice(0, 40), run_settled(20, 40)));
    EXPECT_TRUE(same_bits(batched.slice(40, 4), run_settled(0, 9).slice(5, 4)));
    EXPECT_TRUE(same_bits(batched.slice(44, 1), run_settled(10, 2).slice(1, 1)));
  }
}

}  // namespace
}  // namespace stretto
