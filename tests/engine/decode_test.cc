// The rules inside the decoders, apart from any model.

#include <gtest/gtest.h>

#include <functional>
#include <numeric>

#include "base/keyed_random.h"
#include "decode/diffusion/masked_diffusion.h"
#include "decode/speculative/block_policy.h"
#include "decode/speculative/draft_tree.h"

namespace stretto {
namespace {

TEST(KeyedRandom, GivesThePublishedCanvasNoise) {
  EXPECT_EQ(position_key(7, 0, 0) % 262144, 23928);
  EXPECT_EQ(position_key(7, 20, 0) % 262144, 58754);
  EXPECT_EQ(position_key(7, 20, 1) % 262144, 106653);
}

TEST(Unmasking, EachSamplerAcceptsItsOwnRun) {
  const std::vector<float> confidences = {0.95F, 0.92F, 0.91F, 0.62F, 0.40F};
  EXPECT_EQ(count_unmasked({.rule = UnmaskRule::kNative}, confidences, 9), 3);
  EXPECT_EQ(count_unmasked({.rule = UnmaskRule::kFixed}, confidences, 9), 1);
  EXPECT_EQ(count_unmasked({.rule = UnmaskRule::kReference}, confidences, 9), 3);
  EXPECT_EQ(count_unmasked({.rule = UnmaskRule::kBound}, confidences, 9), 4);
  EXPECT_EQ(count_unmasked({.rule = UnmaskRule::kCumulativeError}, confidences, 9), 1);
  EXPECT_EQ(count_unmasked({.rule = UnmaskRule::kNative, .max_transfer = 2}, confidences, 9), 2);
  EXPECT_EQ(count_unmasked({.threshold = std::nullopt}, confidences, 2), 3);
}

Score slot(std::initializer_list<std::pair<Token, float>> probabilities) {
  Score score;
  Alternative* alternative = score.alternatives;
  for (const auto& [token, probability] : probabilities) *alternative++ = {token, std::log(probability)};
  return score;
}

TEST(DraftTree, HoldsTheLikeliestPathsAndWalksTheTargetsPicks) {
  const std::vector<Score> slots = {slot({{10, 0.6F}, {11, 0.35F}}), slot({{20, 0.7F}, {21, 0.2F}})};
  DraftTree tree;
  EXPECT_NEAR(tree.grow_best_first(1, slots, 4), 0.6 + 0.42 + 0.35 + 0.245, 1e-6);
  EXPECT_EQ(std::vector(tree.tokens().begin(), tree.tokens().end()), (std::vector{1, 10, 20, 11, 20}));
  EXPECT_EQ(std::vector(tree.parents().begin(), tree.parents().end()), (std::vector{-1, 0, 1, 0, 3}));

  std::vector<int> path;
  tree.walk(std::vector<Score>{{11}, {20}, {5}, {20}, {6}}, path);
  EXPECT_EQ(path, (std::vector{0, 3, 4}));
  tree.grow_best_first(1, slots, 64);
  EXPECT_EQ(std::vector(tree.tokens().begin(), tree.tokens().end()), (std::vector{1, 10, 20, 21, 11, 20, 21}));
  EXPECT_EQ(std::vector(tree.parents().begin(), tree.parents().end()), (std::vector{-1, 0, 1, 1, 0, 4, 4}));
}

// A machine whose costs are known, in units of a plain pass of one row.
struct Machine {
  double per_row = 0;
  double drafting = 0;

  double pass(int rows) const { return 1 + per_row * (rows - 1); }
};
constexpr Machine kGpu{0.003, 0.25};
constexpr Machine kCpu{0.25, 0.3};

int lucky_run(int drafted, double acceptance, uint64_t& draws) {
  int accepted = 0;
  while (accepted < drafted && (mix(++draws) >> 11) * 0x1p-53 < acceptance) ++accepted;
  return accepted;
}

// Tokens per unit of time over 512 tokens of each request, whose drafts are each right with `acceptance(tokens so
// far)`.
double simulate(const Machine& machine, int requests, const SpeculationSettings& settings,
                const std::function<double(int)>& acceptance, CostModel& costs) {
  std::vector<std::unique_ptr<BlockPolicy>> policies(requests);
  for (auto& policy : policies)
    policy = make_block_policy(settings, {.kind = DraftKind::kDflash, .max_block_size = 16}, costs);
  uint64_t draws = 0;
  int tokens = 0;
  double time = 0;
  while (tokens < 512 * requests) {
    costs.begin_step({.auto_requests = requests});
    int drafts = 0;
    for (auto& policy : policies) {
      const int drafted = policy->choose({.drafts = 99}).drafts;
      const int accepted = lucky_run(drafted, acceptance(tokens / requests), draws);
      policy->observe({drafted, accepted});
      drafts += drafted;
      tokens += accepted + 1;
    }
    costs.record_pass(requests + drafts, machine.pass(requests + drafts));
    if (drafts > 0) costs.record_drafting(drafts, machine.drafting);
    time += machine.pass(requests + drafts) + (drafts > 0 ? machine.drafting : 0);
  }
  return tokens / time;
}

double simulate(const Machine& machine, int requests, const SpeculationSettings& settings,
                const std::function<double(int)>& acceptance) {
  CostModel costs;
  return simulate(machine, requests, settings, acceptance, costs);
}

// The rate that the best fixed block, or none, has on average.
double best_rate(const Machine& machine, int requests, double acceptance) {
  double best = requests / machine.pass(requests);
  for (int block = 2; block <= 16; ++block) {
    const double tokens = requests * (1 - std::pow(acceptance, block)) / (1 - acceptance);
    best = std::max(best, tokens / (machine.pass(requests * block) + machine.drafting));
  }
  return best;
}

TEST(AutoPolicy, BacksOffFromAUselessDrafter) {
  for (const Machine& machine : {kGpu, kCpu}) {
    for (const int requests : {1, 16}) {
      EXPECT_GT(simulate(machine, requests, {}, [](int) { return 0.0; }), 0.97 * best_rate(machine, requests, 0));
    }
  }
}

TEST(AutoPolicy, FindsTheBestBlockFromAColdStart) {
  // Sixteen requests make about a thousand rounds, whose luck averages to within 3%; one request makes a hundred.
  for (const Machine& machine : {kGpu, kCpu}) {
    for (const double acceptance : {0.5, 0.85}) {
      const auto constant = [acceptance](int) { return acceptance; };
      EXPECT_GT(simulate(machine, 16, {}, constant), 0.93 * best_rate(machine, 16, acceptance));
      EXPECT_GT(simulate(machine, 1, {}, constant), 0.85 * best_rate(machine, 1, acceptance));
    }
  }
}

TEST(AutoPolicy, GivesLikeRequestsOneBlockAndAnUnlikeOneItsOwn) {
  CostModel costs;
  std::vector<std::unique_ptr<BlockPolicy>> policies(16);
  for (auto& policy : policies)
    policy = make_block_policy({}, {.kind = DraftKind::kDflash, .max_block_size = 16}, costs);
  std::vector<int> drafts(16);
  uint64_t draws = 0;
  for (int step = 0; step < 60; ++step) {
    costs.begin_step({.auto_requests = 16});
    for (int i = 0; i < 16; ++i) drafts[i] = policies[i]->choose({.drafts = 99}).drafts;
    for (int i = 0; i < 16; ++i) policies[i]->observe({drafts[i], lucky_run(drafts[i], i == 0 ? 0 : 0.8, draws)});
    const int rows = std::accumulate(drafts.begin(), drafts.end(), 16);
    costs.record_pass(rows, kGpu.pass(rows));
  }
  EXPECT_EQ(std::count(drafts.begin(), drafts.end(), drafts[1]), 15);
  EXPECT_LT(drafts[0], drafts[1]);
}

TEST(CostModel, ShiftsWhatItKnowsToANewLoad) {
  CostModel costs;
  costs.begin_step({.kv_tokens = 1000});
  for (const int rows : {1, 1, 1, 16, 16, 16}) costs.record_pass(rows, kCpu.pass(rows));
  costs.begin_step({.kv_tokens = 16000});
  for (int i = 0; i < 3; ++i) costs.record_pass(16, kCpu.pass(16) + 2);
  EXPECT_DOUBLE_EQ(costs.pass_seconds(1).value(), kCpu.pass(1) + 2);
}

TEST(CostModel, AFewSlowPassesDoNotRuleASizeOut) {
  CostModel costs;
  costs.begin_step({.kv_tokens = 1000});
  for (const int rows : {8, 8, 8, 16, 16, 16}) costs.record_pass(rows, kCpu.pass(rows));
  costs.record_pass(12, 1.3 * kCpu.pass(12));
  EXPECT_LE(costs.pass_seconds(12).value(), kCpu.pass(12));
  for (int i = 0; i < 2; ++i) costs.record_pass(12, kCpu.pass(12) + 0.5);
  EXPECT_DOUBLE_EQ(costs.pass_seconds(12).value(), kCpu.pass(12) + 0.5);

  for (int i = 0; i < 20; ++i) costs.record_pass(8, 9);
  EXPECT_DOUBLE_EQ(costs.pass_seconds(8).value(), kCpu.pass(8));

  costs.begin_step({.kv_tokens = 16000});
  for (const double extra : {9, 2}) costs.record_pass(16, kCpu.pass(16) + extra);
  EXPECT_DOUBLE_EQ(costs.pass_seconds(8).value(), kCpu.pass(8) + 2);
}

TEST(CostModel, ALowEstimateOfALargerSizeDoesNotCapATimedOne) {
  CostModel costs;
  costs.begin_step({.kv_tokens = 1000});
  for (const int rows : {4, 4, 4, 16, 16, 16}) costs.record_pass(rows, 1);
  costs.begin_step({.kv_tokens = 16000});
  for (const int rows : {4, 4, 4, 8, 8, 8}) costs.record_pass(rows, rows / 4.0);
  EXPECT_DOUBLE_EQ(costs.pass_seconds(8).value(), 2);
}

TEST(AutoPolicy, ResumesWhenDraftsBecomeRight) {
  // Never resuming gives 1, and resuming at once 512 / (100 + 412 / 6.3) = 3.1.
  EXPECT_GT(simulate(kGpu, 1, {}, [](int tokens) { return tokens < 100 ? 0.0 : 0.9; }), 2.2);
}

TEST(AutoPolicy, AffordsTreesOnlyWhereRowsAreCheap) {
  const auto nodes = [](const Machine& machine) {
    CostModel costs;
    costs.begin_step({});
    for (const int rows : {1, 16}) costs.record_pass(rows, machine.pass(rows));
    return make_block_policy({}, {.kind = DraftKind::kDflash}, costs)->affordable_tree(15);
  };
  EXPECT_EQ(nodes(kGpu), 63);
  EXPECT_EQ(nodes(kCpu), 0);
}

// Has the model time the machine's passes of up to 16 rows, and drafting at `per_draft` each.
void time_everything(CostModel& costs, const Machine& machine, double per_draft) {
  for (int step = 0; step < 3 * 16; ++step) {
    const int size = 1 + step % 16;
    costs.begin_step({});
    costs.record_pass(size, machine.pass(size));
    for (int draft = 0; draft < size; ++draft) costs.record_drafting(1, per_draft);
  }
  costs.begin_step({});
}

TEST(AutoPolicy, StopsAChainOnceTheDrafterIsUnsure) {
  CostModel costs;
  time_everything(costs, {.per_row = 0.05}, 0.1);
  const auto policy = make_block_policy({}, {.max_block_size = 12, .stops_early = true}, costs);
  EXPECT_TRUE(policy->choose({.drafts = 99}).stepwise);
  EXPECT_TRUE(policy->wants_more(std::vector(8, 0.99F)));
  EXPECT_FALSE(policy->wants_more(std::vector{0.99F, 0.2F}));
  std::vector<SideDraft> sides = {{0, 11, 0.3F}, {1, 12, 0.9F}};
  EXPECT_EQ(policy->worth_verifying(3, std::vector{0.9F, 0.6F, 0.01F}, sides), 2);
  ASSERT_EQ(sides.size(), 1);  // Their chances are 0.03 and 0.32, and a row takes the time of 0.09 tokens.
  EXPECT_EQ(sides[0].token, 12);

  // A drafter that is right despite its doubts gets to go on.
  for (int round = 0; round < 30; ++round) policy->observe({2, 2, std::vector{0.99F, 0.2F}});
  EXPECT_TRUE(policy->wants_more(std::vector{0.99F, 0.2F}));

  costs.begin_step({.auto_requests = 2});
  EXPECT_FALSE(policy->choose({.drafts = 99}).stepwise);
}

TEST(AutoPolicy, NewRequestsDoNotTryAUselessDrafterAllOverAgain) {
  CostModel costs;
  time_everything(costs, kCpu, 0.1);
  int rounds_with_drafts = 0;
  for (int request = 0; request < 20; ++request) {
    const auto policy = make_block_policy({}, {.max_block_size = 16}, costs);
    for (int token = 0; token < 100; ++token) {
      costs.begin_step({});
      const int drafts = policy->choose({.drafts = 99}).drafts;
      policy->observe({drafts, 0});
      rounds_with_drafts += drafts > 0;
    }
  }
  EXPECT_LT(rounds_with_drafts, 30);  // Of 2000.
}

TEST(AutoPolicy, ABatchDraftsWellAfterOneWhoseDraftsWereAllWrong) {
  for (const double acceptance : {0.5, 0.85}) {
    CostModel costs;
    simulate(
        kGpu, 16, {}, [](int) { return 0.0; }, costs);
    EXPECT_GT(simulate(
                  kGpu, 16, {}, [acceptance](int) { return acceptance; }, costs),
              0.93 * best_rate(kGpu, 16, acceptance));
  }
}

TEST(AutoPolicy, ALoneRequestSoonTriesACheapDrafterThatFailedTheLastOne) {
  const auto rate = [](double acceptance, CostModel& costs) {
    return simulate(
        kGpu, 1, {}, [acceptance](int) { return acceptance; }, costs);
  };
  CostModel costs;
  for (int request = 0; request < 3; ++request) rate(0, costs);
  // A wait of 32 steps leaves 480 tokens at 4.8 a step, which is 3.9 in all. One of 128 steps would leave 2.5.
  EXPECT_GT(rate(0.85, costs), 3.5);
}

TEST(AutoPolicy, JudgesFreeDraftsWithoutVerifyingThem) {
  CostModel costs;
  time_everything(costs, kCpu, 0);
  const auto policy = make_block_policy({}, {.max_block_size = 16, .cost = DraftCost::kFree}, costs);
  const auto round = [&](bool right) {
    costs.begin_step({});
    const int drafts = policy->choose({.drafts = 99, .prior_acceptance = 0.1}).drafts;
    std::vector<SideDraft> sides;
    const int verified = policy->worth_verifying(drafts, {}, sides);
    policy->observe({drafts, right ? drafts : 0});
    return verified;
  };
  for (int i = 0; i < 100; ++i) EXPECT_EQ(round(false), 0);
  for (int i = 0; i < 15; ++i) round(true);
  EXPECT_GT(round(true), 0);
}

TEST(AdaptivePolicy, StepsADflashBlockDownAndUp) {
  CostModel costs;
  const auto policy = make_block_policy({.policy = DraftPolicy::kAdaptive},
                                        {.block_size = 16, .adaptive = AdaptiveRule::kStepping}, costs);
  const auto round = [&](bool right) {
    const int drafts = policy->choose({.drafts = 99}).drafts;
    policy->observe({drafts, right ? drafts : 0});
    return drafts + 1;
  };
  for (const int block : {16, 8, 4, 4}) EXPECT_EQ(round(false), block);
  for (int i = 0; i < 7; ++i) EXPECT_EQ(round(true), 4);
  for (const int block : {6, 8, 10}) EXPECT_EQ(round(true), block);
}

}  // namespace
}  // namespace stretto
