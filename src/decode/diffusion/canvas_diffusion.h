// DiffusionGemma's outer loop: the encoder prefills the sequence, a denoiser refines a canvas of random tokens after
// it, and the canvas is emitted whole. A new decoder on the same sequence therefore starts the same canvas again.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "decode/diffusion/given_rows.h"
#include "decode/diffusion/guide.h"
#include "decode/method.h"

namespace stretto {

class CanvasDecoder : public Decoder {
 public:
  CanvasDecoder(const DecodeContext& context, Sequence& sequence);

  void plan(Plan& plan, int prefill_rows) final;
  void take(std::span<const Score> scores) final;

 protected:
  // What a denoiser supplies. `denoise` follows a pass, with `beliefs_` and `step_` brought up to date. It returns 0 to
  // go on, or else how many of `result_` to emit.
  virtual void start_canvas() = 0;
  virtual float belief_temperature(int step) const = 0;
  virtual int belief_top_k() const { return 0; }
  virtual int denoise() = 0;
  virtual int repeat_guard() const { return 0; }  // As Sequence::emit takes it.

  int size() const { return static_cast<int>(canvas_.size()); }

  // Gives a row the noise of the present step.
  void renoise(int row);

  // Runs every row in the next pass, and scores those in [begin, end) that the request has not pinned.
  void score_rows(int begin, int end);

  // Sets `chosen_` to the scored rows by rising entropy, and returns how many of them fit under the entropy bound.
  int rank_by_entropy();

  // Whether the best tokens have held for long enough, at a low mean entropy. Call it once per step.
  bool is_stable();

  // Makes the best token of each of the first `count` rows its result, and returns `count`.
  int settle_on_best(int count);

  const CanvasSettings& settings_;
  int step_ = 0;                // Passes so far over this canvas.
  std::vector<Token> canvas_;   // The next pass's input.
  std::vector<int> forward_;    // The rows that go through the layers, ascending.
  std::vector<int> scored_;     // Those of them that go through the head.
  std::vector<Score> beliefs_;  // For each row, from the last pass that scored it. A pinned row is sure of its token.
  std::vector<Score> result_;
  std::vector<DraftCell> cells_;  // What the live view shows, and whether each row is accepted.
  std::vector<int> chosen_;       // The rows that the present step accepts.

 private:
  void begin();
  void plan_step(Plan& plan);
  void emit(int count);
  bool steering() const { return guide_ && guide_->steering(); }

  // Each returns how many of `result_` to emit, as `denoise` does. `steer` takes its place once the guide steers.
  int steer();
  int follow_grammar(const std::function<bool(int row)>& is_settled);

  GivenRows given_;
  HiddenRows soft_embeddings_;     // The self-conditioning of each row.
  std::vector<bool> conditioned_;  // Whether a row has one.
  std::vector<Token> previous_best_;
  int stable_steps_ = 0;
  std::optional<Guide> guide_;
  int restarted_at_ = 0;  // The step at which the open rows were last all noise.
};

// The random token that a canvas has at `position` in a step.
Token canvas_noise(const Sequence& sequence, const Target& target, int position, int step);

size_t canvas_bytes(const Settings& settings, const DecodeContext& context, int length, int chunk_rows);
void report_canvases(const Outcome& outcome, Statistics& stats);

// The denoisers' methods differ only in their names and their decoder.
template <class Denoiser>
constexpr Method canvas_method(std::string_view id, std::string_view name, std::string_view variant) {
  return {.id = id,
          .name = name,
          .mode = "diffusion",
          .variant = variant,
          .make = [](const DecodeContext& context, Sequence& sequence) -> std::unique_ptr<Decoder> {
            return std::make_unique<Denoiser>(context, sequence);
          },
          .rows_per_pass = [](const Settings& settings,
                              const TargetTraits& target) { return head_rows(settings, target.canvas_length); },
          .extra_bytes = canvas_bytes,
          .report = report_canvases,
          .prefill_gives_token = false};
}

extern const Method kCanvasDiffusion;
extern const Method kTurboDiffusion;

}  // namespace stretto
