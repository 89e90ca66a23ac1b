// The turbo denoiser, a lossy shortcut. Each row's distribution is cut to its top tokens, and an accepted row freezes:
// it is not scored again and, in the compact form, not run through the layers again either.

#include <algorithm>
#include <cmath>
#include <vector>

#include "decode/diffusion/canvas_diffusion.h"
#include "decode/diffusion/confidence.h"

namespace stretto {
namespace {

class TurboDenoiser final : public CanvasDecoder {
 public:
  TurboDenoiser(const DecodeContext& context, Sequence& sequence)
      : CanvasDecoder(context, sequence), turbo_(sequence.settings().turbo) {}

 private:
  void start_canvas() override { repairing_ = 0; }

  float belief_temperature(int step) const override {
    const float share = 1 - std::min(1.0F, static_cast<float>(step) / std::max(settings_.steps - 1, 1));
    return settings_.min_temperature + (settings_.max_temperature - settings_.min_temperature) * share;
  }

  int belief_top_k() const override { return std::min(turbo_.top_k, context_.target.traits().vocab_size); }

  // Since a frozen row is never corrected, a run of one token can grow without end. Once the grammar steers, no row
  // freezes, and the guard is off so that it does not cut valid runs of spaces or digits.
  int repeat_guard() const override { return sequence_.steered ? 0 : turbo_.repeat_guard; }

  int denoise() override {
    if (repairing_ > 0) {
      settle_on_best(repairing_ - cut_at_stop_);
      return repairing_;
    }
    const bool flush = step_ >= std::min(turbo_.flush_steps, settings_.steps);
    choose(flush);
    for (const int row : scored_) {
      renoise(row);
      cells_[row].settled = false;
    }
    for (const int row : chosen_) {
      result_[row] = beliefs_[row];
      canvas_[row] = result_[row].token;
      cells_[row] = {result_[row].token, /*settled=*/true};
    }
    cut_at_stop_ = false;
    const int finished = turbo_.monotone ? freeze() : flush || is_stable() ? settle_on_best(size()) : 0;
    if (finished == 0 || !turbo_.repair) return finished;
    start_repair(finished);
    return 0;
  }

  // Sets `chosen_` to the rows that this step accepts.
  void choose(bool flush) {
    if (flush) {
      chosen_ = scored_;
    } else if (turbo_.rule == AcceptRule::kEntropyBound) {
      chosen_.resize(std::max(rank_by_entropy(), static_cast<int>(turbo_.quota * scored_.size())));
    } else {
      const SwitchedThreshold& switched = turbo_.threshold;
      const float threshold = step_ <= switched.switch_step ? switched.early : switched.late;
      const auto confidence = [&](int row) { return confidence_of(std::log(beliefs_[row].best_probability)); };
      chosen_.clear();
      for (const int row : scored_) {
        const bool in_window = turbo_.window == 0 || row - scored_.front() < turbo_.window;
        if (in_window && confidence(row) >= threshold) chosen_.push_back(row);
      }
      if (chosen_.empty()) chosen_.push_back(*std::ranges::max_element(scored_, {}, confidence));
    }
  }

  // Takes the accepted rows out of the work. Returns the length of the result once there is one.
  int freeze() {
    // A frozen row goes through the layers once more, so that its KV is that of its final token.
    if (turbo_.compact) forward_ = scored_;
    std::erase_if(scored_, [&](int row) { return cells_[row].settled; });

    const auto is_end = [&](const DraftCell& cell) { return cell.settled && sequence_.is_stop(cell.token); };
    const auto end = turbo_.eos_early_stop ? std::ranges::find_if(cells_, is_end) : cells_.end();
    if (end == cells_.end()) return scored_.empty() ? size() : 0;
    const int last = static_cast<int>(end - cells_.begin());
    if (scored_.empty() || scored_.front() > last) {
      cut_at_stop_ = true;
      return last + 1;
    }
    if (turbo_.compact) {
      for (std::vector<int>* rows : {&forward_, &scored_}) std::erase_if(*rows, [last](int row) { return row > last; });
    }
    return 0;
  }

  // One more pass over the whole canvas, after which every row before the stop token takes its best token.
  void start_repair(int length) {
    repairing_ = length;
    for (int row = 0; row < length; ++row) canvas_[row] = result_[row].token;
    score_rows(0, length - cut_at_stop_);
  }

  const TurboSettings& turbo_;
  bool cut_at_stop_ = false;
  int repairing_ = 0;  // The length of the result, during its repair.
};

}  // namespace

constinit const Method kTurboDiffusion = canvas_method<TurboDenoiser>("turbo_diffusion", "turbo", "turbo");

}  // namespace stretto
