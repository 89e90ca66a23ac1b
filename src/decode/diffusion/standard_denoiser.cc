// DiffusionGemma's own denoiser. Every step runs and scores every row. Rows that it accepts keep their sampled token as
// input, and the others get fresh noise. The result is the last step's best tokens, whatever was accepted.

#include <algorithm>

#include "decode/diffusion/canvas_diffusion.h"

namespace stretto {
namespace {

class StandardDenoiser final : public CanvasDecoder {
 public:
  using CanvasDecoder::CanvasDecoder;

 private:
  void start_canvas() override {}

  float belief_temperature(int step) const override {
    const float share = static_cast<float>(settings_.steps - step) / settings_.steps;
    return settings_.min_temperature + (settings_.max_temperature - settings_.min_temperature) * share;
  }

  int repeat_guard() const override { return settings_.repeat_guard; }

  int denoise() override {
    if (step_ == settings_.steps) return settle_on_best(size());
    if (settings_.rule == AcceptRule::kEntropyBound) {
      choose_by_entropy();
    } else {
      choose_by_confidence();
    }
    for (const int row : chosen_) {
      canvas_[row] = beliefs_[row].token;
      cells_[row].settled = true;
    }
    for (int row = 0; row < size(); ++row) {
      if (!cells_[row].settled) renoise(row);
    }
    const bool all_revealed =
        settings_.rule == AcceptRule::kConfidence && std::ranges::all_of(cells_, &DraftCell::settled);
    return is_stable() || all_revealed ? settle_on_best(size()) : 0;
  }

  // A row that one step accepts may be rejected by the next.
  void choose_by_entropy() {
    for (const int row : scored_) cells_[row].settled = false;
    chosen_.resize(rank_by_entropy());
  }

  // A row that is accepted stays so.
  void choose_by_confidence() {
    chosen_.clear();
    int surest = -1;
    for (int row = 0; row < size(); ++row) {
      if (cells_[row].settled) continue;
      if (beliefs_[row].probability >= settings_.threshold) chosen_.push_back(row);
      if (surest < 0 || beliefs_[row].probability > beliefs_[surest].probability) surest = row;
    }
    if (chosen_.empty()) chosen_.push_back(surest);
  }
};

}  // namespace

constinit const Method kCanvasDiffusion = canvas_method<StandardDenoiser>("canvas_diffusion", "diffusion", "");

}  // namespace stretto
