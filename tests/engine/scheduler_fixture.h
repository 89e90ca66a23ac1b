// A scheduler on a small checkpoint, with jobs that record their bits.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdlib>

#include "backend/devices.h"
#include "backend/forwarding_backend.h"
#include "base/error.h"
#include "checkpoint/formats/weight_files.h"
#include "decode/speculative/speculation.h"
#include "engine/scheduler.h"

namespace stretto {

using Output = std::vector<std::pair<Token, uint32_t>>;  // With the bits of each log-probability.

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
  void wake_reader() noexcept override { announced = output.size(); }
  void on_frame(std::span<const DraftCell> /*cells*/, int /*step*/, int /*total_steps*/) override {}
  void on_end(const std::exception_ptr& failure) override {
    error = failure;
    ++ends;
    ends.notify_all();
  }

  SpeculativeDecoder::DrafterFactory drafter;
  Output output;
  size_t announced = 0;  // How much of the output a reader has been woken for.
  std::exception_ptr error;
  std::atomic<int> ends = 0;
};
using Jobs = std::vector<std::shared_ptr<TestJob>>;

struct Pair {
  const char* model;
  const char* drafter;
  DraftKind kind;
  const char* method = "autoregressive";
};

inline std::ostream& operator<<(std::ostream& stream, const Pair& pair) {
  return stream << pair.model << '+' << pair.drafter;
}

// Refuses the allocations whose numbers lie in a range, and can break as a GPU does.
class FailingBackend final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  Buffer allocate(size_t bytes) override {
    const int number = allocations++;
    if (number >= first_failure && number < first_failure + failures) fail("too little memory: allocation {}", number);
    return device_->allocate(bytes);
  }

  std::span<const Score> wait() override {
    const std::span<const Score> scores = device_->wait();
    if (broken) throw Error(ErrorKind::kFailure, "an illegal address", {}, ErrorCode::kDeviceFailed);
    return scores;
  }

  bool broken = false;
  int allocations = 0;
  int first_failure = 0;
  int failures = 0;
};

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
    auto failing = std::make_unique<FailingBackend>(std::move(backend));
    device = failing.get();
    model = load_model(std::move(failing), target, drafter ? &*drafter : nullptr, {.cache_bytes = 64 << 20});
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
  FailingBackend* device = nullptr;
};

// The first six draft.
inline constexpr std::array<Pair, 9> kPairs = {{{"nemotron", "", DraftKind::kSelf},
                                                {"qwen3", "qwen3-dflash", DraftKind::kDflash},
                                                {"qwen3", "qwen3-eagle3", DraftKind::kEagle3},
                                                {"gemma4", "gemma4-dflash", DraftKind::kDflash},
                                                {"gemma4", "gemma4-assistant", DraftKind::kMtp},
                                                {"qwen3.5", "", DraftKind::kMtp},
                                                {"nemotron", "", DraftKind::kNone, "masked_diffusion"},
                                                {"diffusion-gemma", "", DraftKind::kNone, "turbo_diffusion"},
                                                {"diffusion-gemma", "", DraftKind::kNone, "canvas_diffusion"}}};

inline constexpr std::array<Pair, 3> kMoreDrafters = {{{"qwen3", "qwen3-dflash2", DraftKind::kDflash2},
                                                       {"qwen3", "qwen3-dspark", DraftKind::kDspark},
                                                       {"qwen3", "qwen3.5", DraftKind::kModel}}};

inline auto on_both_devices(std::span<const Pair> pairs) {
  return testing::Combine(testing::Values("cpu", "cuda"), testing::ValuesIn(pairs.begin(), pairs.end()));
}

inline std::string test_name(const testing::TestParamInfo<SchedulerTest::ParamType>& test) {
  return std::get<0>(test.param) + "_" + std::to_string(test.index);
}

}  // namespace stretto
