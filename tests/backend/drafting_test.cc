#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/harness.h"
#include "base/keyed_random.h"

namespace stretto {
namespace {

// A GPU's thread reads every 1024th logit, in batches of 16.
constexpr int kVocabularies[] = {5, 1000, 1025, 40003};

using BlockDraftingTest = BackendTest;
STRETTO_ON_EVERY_BACKEND(BlockDraftingTest);

// The indices of a row, by falling value and then by rising index.
std::vector<int> ranked(const Floats& values, int row) {
  std::vector<int> order(values.cols);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int index) { return values(row, index); });
  return order;
}

TEST_P(BlockDraftingTest, ConvolutionStaysWithinEachBlock) {
  constexpr int kWidth = 328;
  constexpr int kGroups = 41;
  constexpr int kTaps = 3;
  const std::vector<int32_t> slots = {0, 1, 2, 3, 0, 0, 1};
  const int rows = static_cast<int>(slots.size());
  for (const bool accumulate : {false, true}) {
    const BlockConvolution op{
        .x = random_rows(rows, kWidth, accumulate ? Element::kF32 : operand()),
        .slots = upload(slots),
        .base = random_rows(kTaps, kWidth),
        .dynamic = random_rows(rows, 2 * kTaps * kGroups).columns(kTaps * kGroups, kTaps * kGroups),
        .out = random_rows(rows, kWidth, accumulate ? Element::kF32 : operand()),
        .accumulate = accumulate};
    const Floats x = read(op.x);
    const Floats base = read(op.base);
    const Floats dynamic = read(op.dynamic);
    const Floats before = read(op.out);
    Doubles expected(rows, kWidth);
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < kWidth; ++i) {
        expected(row, i) = accumulate ? before(row, i) : 0;
        for (int tap = 0; tap <= std::min(slots[row], kTaps - 1); ++tap) {
          expected(row, i) += (double{base(tap, i)} + dynamic(row, tap * kGroups + i / 8)) * x(row - tap, i);
        }
      }
    }
    backend().convolve_block(op);
    EXPECT_TRUE(all_close(read(op.out), expected, 1e-5, op.out.element == Element::kBf16 ? 0x1p-8 : 0));
  }
}

TEST_P(BlockDraftingTest, OnlyTheLargestLogitsStayAndAreCapped) {
  constexpr int kKept = 16;
  for (const int size : kVocabularies) {
    Floats z = random_floats(3, size, 3);
    for (int index = 7; index < size; index += 1024) z(1, index) += 20;  // The largest all fall to one GPU thread.
    for (int index = 0; index < size; ++index) z(2, index) = 1;          // Ties with the last one that is kept stay.
    const Rows logits = upload(z);
    backend().limit_logits({logits, /*soft_cap=*/30, kKept});
    const Floats limited = read(logits);
    for (int row = 0; row < z.rows; ++row) {
      const float floor = z(row, ranked(z, row)[std::min(kKept, size) - 1]);
      for (int index = 0; index < size; ++index) {
        if (z(row, index) < floor) {
          ASSERT_EQ(limited(row, index), -INFINITY) << size << ", row " << row;
        } else {
          ASSERT_NEAR(limited(row, index), 30 * std::tanh(z(row, index) / 30.0), 1e-4) << size << ", row " << row;
        }
      }
    }
  }
}

TEST_P(BlockDraftingTest, PicksFollowTheKeyedNoiseAndGoToTheirScores) {
  for (const int size : kVocabularies) {
    const std::vector<DraftPick> picks = {{2, kMaxAlternatives}, {0, 0, 2.0F, 1, 77}, {3, 3, 0.7F, 0.5F, 78}};
    std::vector<Token> ids(size);
    std::iota(ids.begin(), ids.end(), 100);
    const Floats z = random_floats(3, size, 2);
    const Floats confidence = random_floats(3, 1);
    backend().pick_drafts({upload(z), upload(picks), 4, upload(ids), upload(confidence), 0.25F});
    const std::span<const Score> scores = run_queued();

    for (int row = 0; row < z.rows; ++row) {
      const DraftPick& pick = picks[row];
      const Score& score = scores[pick.score];
      const std::vector<int> order = ranked(z, row);
      const auto noisy = [&](int i) {
        return z(row, i) + pick.temperature * pick.noise_weight * gumbel(pick.key, ids[i]);
      };
      const int drawn = std::ranges::max(order, {}, noisy);
      double sum = 0;
      for (const int index : order) sum += std::exp(z(row, index));
      EXPECT_EQ(score.token, ids[drawn]);
      EXPECT_NEAR(score.logprob, z(row, drawn) - std::log(sum), 1e-4);
      EXPECT_EQ(score.best, ids[order[0]]);
      EXPECT_NEAR(score.probability, activate(Activation::kSigmoid, confidence(row, 0) + 0.25), 1e-6);
      for (int rank = 0; rank < kMaxAlternatives; ++rank) {
        const bool listed = rank < std::min(pick.alternatives, size);
        ASSERT_EQ(score.alternatives[rank].token, listed ? ids[order[rank]] : kNoToken);
        if (!listed) continue;
        EXPECT_NEAR(score.alternatives[rank].logprob, z(row, order[rank]) - std::log(sum), 1e-4);
      }
    }
  }
}

TEST_P(BlockDraftingTest, LogitsThatAreNotNumbersGiveNoToken) {
  const Rows logits = make_rows(1, 1000);
  const auto picks = upload(std::vector<DraftPick>{{0, 3, 1, 1, 5}});
  backend().limit_logits({logits, 0, 4});
  backend().pick_drafts({logits, picks, 1});
  EXPECT_EQ(run_queued()[0].token, kNoToken);
}

}  // namespace
}  // namespace stretto
