// The scheduler on the small checkpoints, with drafts that are right or wrong on purpose and memory that runs out.

#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cstdlib>

#include "backend/devices.h"
#include "checkpoint/formats/weight_files.h"
#include "decode/speculative/speculation.h"

namespace stretto {
namespace {

using Output = std::vector<std::pair<Token, uint32_t>>;  // With the bits of each log-probability.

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

class TestJob final : public Job {
 public:
  using Job::Job;

  std::unique_ptr<Decoder> start(const DecodeContext& context) override {
    return drafter ? std::make_unique<SpeculativeDecoder>(context, sequence, drafter) : Job::start(context);
  }
  bool on_token(const Score& score, bool /*shown*/) override {
    output.emplace_back(score.token, std::bit_cast<uint32_t>(score.logprob));
    return true;
  }
  void on_frame(std::span<const DraftCell> /*cells*/, int /*step*/, int /*total_steps*/) override {}
  void on_end(const std::exception_ptr& failure) override { error = failure; }

  SpeculativeDecoder::DrafterFactory drafter;
  Output output;
  std::exception_ptr error;
};
using Jobs = std::vector<std::shared_ptr<TestJob>>;

struct Pair {
  const char* model;
  const char* drafter;
  DraftKind kind;
  const char* method = "autoregressive";
};

std::ostream& operator<<(std::ostream& stream, const Pair& pair) { return stream << pair.model << '+' << pair.drafter; }

class SchedulerTest : public testing::TestWithParam<std::tuple<std::string, Pair>> {
 protected:
  void SetUp() override {
    std::unique_ptr<Backend> backend;
    try {
      backend = open_backend(std::get<0>(GetParam()), {.threads = 1});
    } catch (const Error& error) {
      if (std::getenv("STRETTO_REQUIRE_CUDA") != nullptr) throw;
      GTEST_SKIP() << error.what();
    }
    const auto source = [](const std::string& name) {
      const std::filesystem::path folder = "tests/data/models/" + name;
      const Config config = Config::load(folder / "config.json");
      return ModelSource{config, open_weights(folder, config), folder};
    };
    ModelSource target = source(pair().model);
    std::optional<ModelSource> drafter;
    if (*pair().drafter != 0) drafter = source(pair().drafter);
    model = load_model(std::move(backend), target, drafter ? &*drafter : nullptr, {.cache_bytes = 64 << 20});
  }

  static const Pair& pair() { return std::get<1>(GetParam()); }

  // Prompts agree on their first `shared` tokens.
  static std::shared_ptr<TestJob> job(int seed, int prompt_size, int max_tokens, int shared = 0, bool drafts = true) {
    Settings settings{.method = &find_method(pair().method),
                      .max_tokens = max_tokens,
                      .sampling = {.temperature = 0.8F, .seed = static_cast<uint64_t>(seed)},
                      .speculation = {drafts ? pair().kind : DraftKind::kNone, DraftPolicy::kFixed, 8},
                      .masked = {.steps = 3},
                      .canvas = {.steps = 3},
                      .turbo = {.compact = true, .repeat_guard = 0}};
    Prompt prompt;
    for (int i = 0; i < prompt_size; ++i) prompt.tokens.push_back(300 + (i * i + (i < shared ? 0 : 1 + seed)) % 400);
    return std::make_shared<TestJob>(settings, prompt);
  }

  static void run(Scheduler& scheduler, const Jobs& jobs) {
    for (const auto& added : jobs) scheduler.add(added);
    while (!scheduler.idle()) scheduler.step();
    for (const auto& ended : jobs) {
      if (ended->error) std::rethrow_exception(ended->error);
    }
  }

  Output alone(const std::shared_ptr<TestJob>& plain) {
    Scheduler scheduler(model, {});
    run(scheduler, {plain});
    return plain->output;
  }

  LoadedModel model;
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
  constexpr int kTokens = 520;
  Jobs jobs;
  std::vector<Output> truths;
  for (int seed = 0; seed < 3; ++seed) {
    jobs.push_back(job(seed, 20, kTokens));
    truths.push_back(alone(job(seed, 20, kTokens, 0, /*drafts=*/false)));
  }
  model.memory.cache_bytes = 3 * Scheduler(model, {}).expected_bytes(*jobs[0]);
  Scheduler scheduler(model, {.parallel = 3, .prefix_cache = true});
  run(scheduler, jobs);
  for (size_t i = 0; i < jobs.size(); ++i) EXPECT_EQ(jobs[i]->output, truths[i]);
  EXPECT_GT(scheduler.load().preemptions, 0);
  EXPECT_EQ(scheduler.load().cache_bytes_used, scheduler.prefix_cache_bytes());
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

// The first six draft.
constexpr std::array<Pair, 8> kPairs = {{{"nemotron", "", DraftKind::kSelf},
                                         {"qwen3", "qwen3-dflash", DraftKind::kDflash},
                                         {"qwen3", "qwen3-eagle3", DraftKind::kEagle3},
                                         {"gemma4", "gemma4-dflash", DraftKind::kDflash},
                                         {"gemma4", "gemma4-assistant", DraftKind::kMtp},
                                         {"qwen3.5", "", DraftKind::kMtp},
                                         {"nemotron", "", DraftKind::kNone, "masked_diffusion"},
                                         {"diffusion-gemma", "", DraftKind::kNone, "turbo_diffusion"}}};

auto on_both_devices(size_t pairs) {
  return testing::Combine(testing::Values("cpu", "cuda"), testing::ValuesIn(kPairs.begin(), kPairs.begin() + pairs));
}

std::string test_name(const testing::TestParamInfo<SchedulerTest::ParamType>& test) {
  return std::get<0>(test.param) + "_" + std::to_string(test.index);
}

INSTANTIATE_TEST_SUITE_P(, SchedulerTest, on_both_devices(kPairs.size()), test_name);
INSTANTIATE_TEST_SUITE_P(, DraftingTest, on_both_devices(6), test_name);

}  // namespace
}  // namespace stretto
