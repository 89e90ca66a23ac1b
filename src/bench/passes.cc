#include <algorithm>

#include "base/error.h"
#include "bench/sections.h"
#include "decode/diffusion/canvas_diffusion.h"

namespace stretto::bench {
namespace {

// A prefill takes as long as tens of passes.
constexpr int kMaxPrefillRepeats = 5;

// Reads the prompt, then runs the same rows after it again and again, like drafts that are never accepted.
class RepeatedPass final : public Decoder {
 public:
  RepeatedPass(const DecodeContext& context, Sequence& sequence, int rows) : Decoder(context, sequence) {
    for (int row = 0; row < rows; ++row) tokens_.push_back(sequence.tokens()[row % sequence.size()]);
  }

  void plan(Plan& plan, int prefill_rows) override {
    if (prefilling()) {
      plan_prefill(plan, prefill_rows);
      return;
    }
    Segment segment = target_segment();
    segment.drafts = static_cast<int>(tokens_.size());
    for (Row& row : plan.add_causal(segment, caches.target.length(), tokens_)) {
      plan.score(row, sampler_.next_token(plan));
    }
  }

  void take(std::span<const Score> /*scores*/) override {
    if (prefilling()) commit_prefill();
  }

 private:
  std::vector<Token> tokens_;
};

// Compact turbo with its progress held: after the first step the same rows, spread over the canvas, stay unsettled.
class HeldCompactTurbo final : public CanvasDecoder {
 public:
  HeldCompactTurbo(const DecodeContext& context, Sequence& sequence, int rows)
      : CanvasDecoder(context, sequence), rows_(rows) {}

 private:
  void start_canvas() override {}
  float belief_temperature(int /*step*/) const override { return settings_.max_temperature; }
  int belief_top_k() const override { return sequence_.settings().turbo.top_k; }

  int denoise() override {
    rank_by_entropy();
    scored_.clear();
    for (int i = 0; i < rows_; ++i) scored_.push_back(i * size() / rows_);
    forward_ = scored_;
    for (const int row : scored_) renoise(row);
    return 0;
  }

  int rows_;
};

size_t key_bytes(const CacheLayout& layout, int context) {
  size_t bytes = layout.state_bytes;
  for (const PageGroup& group : layout.groups) {
    bytes += group.page_bytes / kPageSlots * (group.window > 0 ? std::min(group.window, context) : context);
  }
  return bytes;
}

// Fills in the measurements of `pass`.
PassTime time_job(const Rig& rig, Session& session, PassTime pass, const Settings& settings, DecoderFactory make) {
  rig.status(strformat("{} rows after {} tokens", pass.rows, pass.context));
  session.add(settings, pass.context, 0, std::move(make));
  session.prefill();
  pass.seconds = session.median_step(rig.options.repeats);
  rig.meter.start();
  session.step();
  pass.traffic = rig.meter.stop();
  pass.key_bytes = key_bytes(rig.model.target->cache_layout(), pass.context);
  session.clear();
  return pass;
}

template <class Kind>
DecoderFactory with_rows(int rows) {
  return [rows](const DecodeContext& context, Sequence& sequence) {
    return std::make_unique<Kind>(context, sequence, rows);
  };
}

}  // namespace

void time_passes(const Rig& rig) {
  const int most = std::ranges::max(rig.options.rows);
  if (rig.model.target->cache_layout().state_bytes > 0 && most > kMaxTentativeRows) {
    reject("rows is {}; a model with recurrent layers verifies at most {}", most, kMaxTentativeRows);
  }
  for (const int context : rig.options.contexts) {
    Session session(rig, {.prefix_cache = true}, context + most);
    for (const int rows : rig.options.rows) {
      rig.results.passes.push_back(
          time_job(rig, session, {.context = context, .rows = rows}, {.max_tokens = 1}, with_rows<RepeatedPass>(rows)));
    }
  }
}

void time_prefill(const Rig& rig) {
  const int tokens = rig.options.prefill;
  rig.status(strformat("A prefill of {} tokens", tokens));
  Session session(rig, {}, tokens);
  std::vector<double> times;
  for (int run = 0; run <= std::min(rig.options.repeats, kMaxPrefillRepeats); ++run) {
    session.add({.max_tokens = 1}, tokens, run);
    const Clock::time_point started = Clock::now();
    session.prefill();
    if (run > 0) times.push_back(seconds_between(started, Clock::now()));
    session.clear();
  }
  rig.results.prefills.push_back({tokens, median(times)});
}

void time_steps(const Rig& rig) {
  const int canvas = rig.model.target->traits().canvas_length;
  if (canvas == 0) reject("the section 'steps' needs a DiffusionGemma model");
  if (const int most = std::ranges::max(rig.options.rows); most > canvas) {
    reject("rows is {}, but the canvas has {}", most, canvas);
  }
  // The canvas never settles, and no row of the turbo denoiser freezes.
  Settings settings{
      .max_tokens = canvas,
      .sampling = {.temperature = 1},
      .canvas = {.steps = kWarmUpSteps + rig.options.repeats + 2, .full_canvas = true, .settled_entropy = 0},
      .turbo = {.monotone = false}};
  for (const int context : rig.options.contexts) {
    Session session(rig, {.prefix_cache = true}, context + canvas);
    const auto time = [&](const char* denoiser, int rows, DecoderFactory make) {
      rig.results.steps.push_back(time_job(rig, session, {denoiser, context, rows}, settings, std::move(make)));
    };
    time("standard", canvas, kCanvasDiffusion.make);
    time("turbo", canvas, kTurboDiffusion.make);
    for (const int rows : rig.options.rows) time("compact", rows, with_rows<HeldCompactTurbo>(rows));
  }
}

}  // namespace stretto::bench
