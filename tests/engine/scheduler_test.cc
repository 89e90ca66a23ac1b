// The scheduler on the small checkpoints, with drafts that are right or wrong on purpose and memory that runs out.

#include "engine/scheduler_fixture.h"

namespace stretto {
namespace {

// Runs the real drafter, and then replaces its drafts: in round r the first right(r) are the true tokens.
class ScriptedDrafter final : public Drafter {
 public:
  ScriptedDrafter(const DrafterContext& context, const Output& truth, std::function<int(int)> right)
      : real_(make_drafter(context)), sequence_(context.sequence), truth_(truth), right_(std::move(right)) {}

  DrafterTraits traits() const override { return real_->traits(); }
  void capture_features(std::span<Row> rows) override { real_->capture_features(rows); }
  DraftOffer offer() override { return {sequence_.remaining() - 1}; }
  void plan(Plan& plan) override { real_->plan(plan); }
  void take(std::span<const Score> scores) override { real_->take(scores); }
  std::span<const Token> drafts() const override { return drafts_; }

  void start(int count) override {
    real_->start(count);
    drafts_.clear();
    const int right = count > 0 ? right_(round_++) : 0;
    const int next = sequence_.size() - sequence_.prompt_size();
    for (int i = 0; i < count; ++i) drafts_.push_back(truth_[next + i].first ^ (i == right));
  }

 private:
  std::unique_ptr<Drafter> real_;
  const Sequence& sequence_;
  const Output& truth_;
  std::function<int(int)> right_;
  int round_ = 0;
  std::vector<Token> drafts_;
};

using DraftingTest = SchedulerTest;

TEST_P(DraftingTest, RejectionAtAnyOffsetChangesNoBit) {
  const Output truth = alone(job(1, 50, 201, 0, /*drafts=*/false));
  const std::vector<std::function<int(int)>> scripts = {[](int) { return 0; }, [](int round) { return round % 8; },
                                                        [](int) { return 7; }};
  Jobs jobs;
  for (const auto& script : scripts) {
    jobs.push_back(job(1, 50, 201));
    jobs.back()->drafter = [&](const DrafterContext& context) {
      return std::make_unique<ScriptedDrafter>(context, truth, script);
    };
  }
  Scheduler scheduler(model, {.parallel = 3});
  run(scheduler, jobs);
  for (const auto& ended : jobs) EXPECT_EQ(ended->output, truth);
  EXPECT_EQ(jobs[0]->sequence.counters.draft_rounds, 200);
  EXPECT_EQ(jobs[1]->sequence.counters.draft_rounds, 46);  // Eight rounds give 36 tokens.
  EXPECT_EQ(jobs[2]->sequence.counters.draft_rounds, 25);
}

TEST_P(SchedulerTest, PreemptionChangesNoBitAndLosesNoPage) {
  // Room for three requests as admission counts them, and not for three at their full length.
  // On a GPU, most of the room of Gemma and its assistant is sliding windows, which only longer replies outgrow.
  const auto& [device_name, pair] = GetParam();
  const int tokens =
      std::string_view(device_name) == "cuda" && std::string_view(pair.drafter) == "gemma4-assistant" ? 1040 : 520;
  Jobs jobs;
  std::vector<Output> truths;
  for (int seed = 0; seed < 3; ++seed) {
    jobs.push_back(job(seed, 20, tokens));
    truths.push_back(alone(job(seed, 20, tokens, 0, /*drafts=*/false)));
  }
  model.memory.cache_bytes = 3 * Scheduler(model, {}).expected_bytes(*jobs[0]);
  Scheduler scheduler(model, {.parallel = 3, .prefix_cache = true});
  run(scheduler, jobs);
  for (size_t i = 0; i < jobs.size(); ++i) EXPECT_EQ(jobs[i]->output, truths[i]);
  EXPECT_GT(scheduler.load().preemptions, 0);
  EXPECT_EQ(scheduler.load().cache_bytes_used, scheduler.prefix_cache_bytes());
}

// A CPU's next pass would hold the news back, whereas a GPU's runs while the readers are woken.
TEST_P(SchedulerTest, ReadersHearOfTokensBeforeTheNextPassEnds) {
  const auto running = job(0, 20, 70);
  Scheduler scheduler(model, {});
  scheduler.add(running);
  for (size_t before = 0;; before = running->output.size()) {
    scheduler.step();
    if (scheduler.idle()) break;
    ASSERT_EQ(running->announced, device->properties().asynchronous ? before : running->output.size());
  }
  EXPECT_EQ(running->output.size(), 70);
}

TEST_P(SchedulerTest, ASharedPrefixIsReadOnce) {
  Scheduler scheduler(model, {.prefix_cache = true});
  // The second teaches a cache that cannot be cut anywhere where prompts part; the fourth repeats the first.
  const Jobs jobs = {job(0, 420, 1, 200), job(1, 420, 20, 200), job(2, 420, 20, 200), job(0, 420, 20, 200)};
  run(scheduler, jobs);
  EXPECT_EQ(jobs[2]->cached_tokens, 192);
  EXPECT_EQ(jobs[3]->cached_tokens, 416);
  for (const int index : {2, 3}) {
    const auto fresh = job(index % 3, 420, 20, 200);
    EXPECT_EQ(jobs[index]->output, alone(fresh));
    EXPECT_EQ(jobs[index]->sequence.counters.drafts_accepted, fresh->sequence.counters.drafts_accepted);
  }
}

INSTANTIATE_TEST_SUITE_P(, SchedulerTest, on_both_devices(kPairs), test_name);
INSTANTIATE_TEST_SUITE_P(, DraftingTest, on_both_devices(std::span(kPairs).first(6)), test_name);

}  // namespace
}  // namespace stretto
