#include "decode/speculative/speculation.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/keyed_random.h"
#include "bench/sections.h"

namespace stretto::bench {
namespace {

constexpr std::array kFixedBlocks = {2, 3, 4, 6, 8, 12, 16};
constexpr int kTrialRounds = 5;

// A fixed block is run in full only if its trial promises this share of plain decoding's speed.
constexpr double kWorthRunning = 0.97;

constexpr int kCostRounds = 32;
constexpr double kCostAcceptance = 0.85;

// Lets the real drafter work, then replaces its drafts: each is the target's own token with the given probability.
// Whether it is depends on the position alone, so every block size meets the same luck.
class ScriptedDrafter final : public Drafter {
 public:
  ScriptedDrafter(const DrafterContext& context, std::span<const Token> truth, double acceptance, uint64_t seed)
      : real_(make_drafter(context)), context_(context), truth_(truth), acceptance_(acceptance), seed_(seed) {}

  DrafterTraits traits() const override { return real_->traits(); }
  void capture_features(std::span<Row> rows) override { real_->capture_features(rows); }
  DraftOffer offer() override { return real_->offer(); }
  void plan(Plan& plan) override { real_->plan(plan); }
  std::span<const Token> drafts() const override { return drafts_; }
  std::span<const float> confidences() const override { return real_->confidences(); }
  void want_steps() override { real_->want_steps(); }
  void stop() override { real_->stop(); }

  void start(int count) override {
    real_->start(count);
    drafts_.clear();
  }

  void take(std::span<const Score> scores) override {
    real_->take(scores);
    drafts_.clear();
    const int first = context_.sequence.size();
    for (int position = first; position < first + std::ssize(real_->drafts()); ++position) {
      const bool right = static_cast<double>(position_key(seed_, position, 1)) < acceptance_ * 0x1p64;
      drafts_.push_back((truth_[position] + (right ? 0 : 1)) % context_.shared.target.traits().vocab_size);
    }
  }

 private:
  std::unique_ptr<Drafter> real_;
  DrafterContext context_;
  std::span<const Token> truth_;  // The prompt, then plain decoding's reply.
  double acceptance_;
  uint64_t seed_;
  std::vector<Token> drafts_;
};

struct Run {
  double tokens_per_second = 0;
  double median_step = 0;
  double drafts_per_round = 0;
};

// Some requests with prompts of their own, on one scheduler. The prompts are read once and kept in the prefix cache,
// and the cost model keeps what it has learned from run to run, as a server's does.
class Workload {
 public:
  Workload(const Rig& rig, DraftKind kind, int requests, int context)
      : rig_(rig),
        kind_(kind),
        requests_(requests),
        context_(context),
        session_(rig, {.parallel = requests, .prefix_cache = true}, context + rig.options.tokens) {
    status("prefill");
    // Two tokens make the drafter read the prompt too.
    for (int i = 0; i < requests; ++i) session_.add({.max_tokens = 2, .speculation = fixed(2)}, context, i);
    while (!session_.idle()) session_.step();
    session_.clear();
  }

  SpeculationSettings fixed(int block) const {
    return {.kind = kind_, .policy = DraftPolicy::kFixed, .block_size = block, .tree_size = 0};
  }

  // The first run must be a plain one, whose tokens the later ones draft and must arrive at.
  Run run(const SpeculationSettings& speculation, double acceptance) {
    const std::vector<const Sequence*> sequences = start(speculation, acceptance);
    double tokens = 0;
    for (const Sequence* sequence : sequences) tokens += sequence->remaining();
    std::vector<double> steps;
    const Clock::time_point started = Clock::now();
    while (!session_.idle()) steps.push_back(session_.step());
    Run run{tokens / seconds_between(started, Clock::now()), median(steps)};

    for (int i = 0; i < requests_; ++i) {
      const Sequence& sequence = *sequences[i];
      if (std::ssize(truths_) == i) truths_.emplace_back(sequence.tokens().begin(), sequence.tokens().end());
      STRETTO_CHECK(std::ranges::equal(sequence.tokens(), truths_[i]));
      const auto rounds = static_cast<double>(std::max<int64_t>(1, sequence.counters.draft_rounds));
      run.drafts_per_round += static_cast<double>(sequence.counters.drafted) / rounds / requests_;
    }
    session_.clear();
    return run;
  }

  double median_round(const SpeculationSettings& speculation, std::optional<double> acceptance, int rounds) {
    start(speculation, acceptance);
    const double seconds = session_.median_step(rounds);
    session_.clear();
    return seconds;
  }

  void status(std::string_view doing) const {
    rig_.status(strformat("Speculation, {} x {} tokens: {}", requests_, context_, doing));
  }

 private:
  // Without an acceptance, the drafts are the drafter's own.
  std::vector<const Sequence*> start(const SpeculationSettings& speculation, std::optional<double> acceptance) {
    std::vector<const Sequence*> sequences;
    for (int i = 0; i < requests_; ++i) {
      const auto drafter = [=, this](const DrafterContext& context) -> std::unique_ptr<Drafter> {
        if (!acceptance || speculation.kind == DraftKind::kNone) return make_drafter(context);
        return std::make_unique<ScriptedDrafter>(context, truths_[i], *acceptance, i);
      };
      const auto decoder = [drafter](const DecodeContext& context, Sequence& sequence) {
        return std::make_unique<SpeculativeDecoder>(context, sequence, drafter);
      };
      sequences.push_back(
          &session_.add({.max_tokens = rig_.options.tokens, .speculation = speculation}, context_, i, decoder));
    }
    session_.prefill();
    return sequences;
  }

  const Rig& rig_;
  DraftKind kind_;
  int requests_;
  int context_;
  Session session_;
  std::vector<std::vector<Token>> truths_;
};

struct Trial {
  int block = 0;
  double seconds = 0;

  // Of one request.
  double tokens_per_second(double acceptance) const {
    double tokens = 0;
    for (int i = 0; i < block; ++i) tokens += std::pow(acceptance, i);
    return tokens / seconds;
  }
};

void time_workload(const Rig& rig, const DrafterTraits& drafter, int requests, int context) {
  Workload workload(rig, drafter.kind, requests, context);
  workload.status("plain");
  const Run plain = workload.run({}, 0);

  workload.status("rounds");
  std::vector<Trial> trials;
  for (const int block : kFixedBlocks) {
    if (block > std::max(2, drafter.max_block_size)) break;
    trials.push_back({block, workload.median_round(workload.fixed(block), 0, kTrialRounds)});
  }
  SpeculationSettings whole = workload.fixed(drafter.block_size);
  RoundTimes times{.requests = requests,
                   .context = context,
                   .block = drafter.block_size,
                   .plain = plain.median_step,
                   .round = workload.median_round(whole, kCostAcceptance, kCostRounds)};
  if (drafter.gives_trees && requests == 1 && rig.model.target->cache_layout().state_bytes == 0) {
    times.chain = workload.median_round(whole, std::nullopt, rig.options.repeats);
    whole.tree_size = kMaxTreeNodes;
    times.tree = workload.median_round(whole, std::nullopt, rig.options.repeats);
  }
  rig.results.rounds.push_back(times);

  for (const double acceptance : rig.options.acceptances) {
    workload.status(strformat("acceptance {}", acceptance));
    // A GPU captures a graph for each new shape of pass, which whichever run came first would pay for alone. A batch
    // has too many shapes for that to matter.
    const SpeculationSettings auto_policy{.kind = drafter.kind, .tree_size = 0};
    if (requests == 1 && acceptance > 0) workload.run(auto_policy, acceptance);
    const Run automatic = workload.run(auto_policy, acceptance);
    PolicyRates rates{.requests = requests,
                      .context = context,
                      .acceptance = acceptance,
                      .plain = plain.tokens_per_second,
                      .automatic = automatic.tokens_per_second,
                      .automatic_drafts = automatic.drafts_per_round};
    const auto promise = [acceptance](const Trial& trial) { return trial.tokens_per_second(acceptance); };
    if (const Trial best = std::ranges::max(trials, {}, promise); promise(best) * plain.median_step > kWorthRunning) {
      rates.best_block = best.block;
      if (requests == 1) workload.run(workload.fixed(best.block), acceptance);
      rates.fixed = workload.run(workload.fixed(best.block), acceptance).tokens_per_second;
    }
    rig.results.policies.push_back(rates);
  }
}

}  // namespace

void time_speculation(const Rig& rig) {
  if (!rig.model.drafter) reject("the section 'speculation' needs a draft model, or the shape qwen3-8b");
  for (const int requests : rig.options.requests) {
    for (const int context : rig.options.contexts) time_workload(rig, rig.model.drafter->traits(), requests, context);
  }
}

}  // namespace stretto::bench
