// Plain models, DFlash 2 and DSpark as drafters, when the cache pool runs out.

#include "engine/scheduler_fixture.h"

namespace stretto {
namespace {

using DraftKindsTest = SchedulerTest;

// Every other request verifies trees, where its drafter gives them.
TEST_P(DraftKindsTest, PreemptionChangesNoBitAndLosesNoPage) {
  constexpr int kTokens = 480;
  Jobs jobs;
  std::vector<Output> truths;
  for (int seed = 0; seed < 3; ++seed) {
    const auto plain = job(seed, 20, kTokens, 0, /*drafts=*/false);
    Settings settings = plain->sequence.settings();
    settings.speculation = {.kind = pair().kind, .policy = DraftPolicy::kFixed, .block_size = 4};
    if (seed % 2 == 0 && model.drafter->traits().gives_trees) settings.speculation.tree_size = 5;
    const std::span<const Token> prompt = plain->sequence.tokens();
    jobs.push_back(std::make_shared<TestJob>(settings, Prompt{.tokens = {prompt.begin(), prompt.end()}}));
    truths.push_back(alone(plain));
  }
  model.memory.cache_bytes = 3 * Scheduler(model, {}).expected_bytes(*jobs[0]);
  Scheduler scheduler(model, {.parallel = 3, .prefix_cache = true});
  run(scheduler, jobs);
  for (size_t i = 0; i < jobs.size(); ++i) EXPECT_EQ(jobs[i]->output, truths[i]);
  EXPECT_GT(scheduler.load().preemptions, 0);
  EXPECT_EQ(scheduler.load().cache_bytes_used, scheduler.prefix_cache_bytes());
}

INSTANTIATE_TEST_SUITE_P(, DraftKindsTest, on_both_devices(kMoreDrafters), test_name);

}  // namespace
}  // namespace stretto
