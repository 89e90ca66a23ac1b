#include "decode/diffusion/masked_diffusion.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "decode/diffusion/confidence.h"
#include "decode/diffusion/given_rows.h"
#include "decode/diffusion/guide.h"

namespace stretto {
namespace {

// A block starts as masks after one token, its anchor, which a causal pass picked. It is emitted whole, and then
// prefilled causally, which picks the next anchor. So a new decoder on the same sequence starts the same block again.
class MaskedDecoder final : public Decoder {
 public:
  MaskedDecoder(const DecodeContext& context, Sequence& sequence)
      : Decoder(context, sequence),
        settings_(sequence.settings().masked),
        mask_(context.target.traits().mask_token),
        given_(sequence) {
    if (Constraint* constraint = sampler_.constraint()) guide_.emplace(sequence, *constraint);
  }

  void plan(Plan& plan, int prefill_rows) override {
    if (tokens_to_prefill() == 0) {
      plan_step(plan);
      return;
    }
    const std::span<Row> rows = plan_prefill(plan, prefill_rows);
    if (std::ssize(rows) == tokens_to_prefill()) plan.score(rows.back(), anchor_request(plan));
  }

  void take(std::span<const Score> scores) override {
    if (tokens_to_prefill() == 0) {
      unmask(scores);
    } else {
      sequence_.counters.commit_passes += !prefilling();
      if (guide_ && !scores.empty() && !sampler_.constraint()->allows({&scores.front().token, 1})) {
        guide_->start_steering();  // The same rows run again, with the mask.
        return;
      }
      commit_prefill();
      if (scores.empty()) return;
      start_block(scores.front());
    }
    if (guide_) follow_grammar();
    if (sequence_.settings().draft_frames) show();
    if (!masked_.empty() && !has_settled_end()) return;
    if (guide_) guide_->end_block();
    for (const Score& score : picks_) {
      if (!sequence_.emit(score)) break;
    }
  }

 private:
  bool steering() const { return guide_ && guide_->steering(); }

  // A valid reply must not depend on the grammar. Masking out invalid tokens never changes a valid pick, except that
  // top_k, top_p and min_p then admit other tokens. So with those, the mask is applied only after an invalid pick.
  ScoreRequest anchor_request(Plan& plan) {
    ScoreRequest request = sampler_.next_token(plan);
    const bool filters = request.temperature > 0 && (request.top_k > 0 || request.top_p < 1 || request.min_p > 0);
    if (filters && !steering()) request.allowed = {};
    given_.restrict(0, plan, request);
    return request;
  }

  void start_block(const Score& anchor) {
    const int size = std::min(settings_.block_length, given_.rows_wanted());
    block_.assign(size, mask_);
    picks_.assign(size, {});
    masked_.clear();
    for (int i = 0; i < size; ++i) {
      if (i == 0 || given_.is_pinned(i)) {
        picks_[i] = given_.is_pinned(i) ? given_score(given_[i].token) : anchor;
        block_[i] = picks_[i].token;
      } else {
        masked_.push_back(i);
      }
    }
    step_ = 0;
    sequence_.counters.blocks += 1;
  }

  int steps() const { return std::min(settings_.steps, static_cast<int>(block_.size())); }

  void plan_step(Plan& plan) {
    const int position = caches.target.length();
    const int size = static_cast<int>(block_.size());
    Segment segment = target_segment();
    if (settings_.ar_weight > 0) {
      // First a causal pass over the same block: its row i - 1 also predicts position i.
      if (causal_.count() < size) causal_ = HiddenRows(context_.pool, size, context_.target.traits().hidden_size);
      for (Row& row : plan.add_causal(segment, position, block_)) row.hidden = causal_.row(row.position - position);
      segment.pass_index = 1;
      segment.blend = settings_.ar_weight;
    }
    const std::span<Row> rows = plan.add_block(segment, position, block_);
    for (const int i : masked_) {
      if (segment.blend > 0) rows[i].input = causal_.row(i - 1);
      ScoreRequest request = sampler_.denoising(position + i, step_ + 1);
      request.excluded = mask_;
      given_.restrict(i, plan, request);
      if (guide_) guide_->restrict(i, plan, request);
      plan.score(rows[i], request);
    }
  }

  void unmask(std::span<const Score> scores) {
    const int masks = static_cast<int>(masked_.size());
    for (int i = 0; i < masks; ++i) picks_[masked_[i]] = scores[i];
    const auto confidence = [&](int i) { return confidence_of(picks_[i].logprob); };
    std::ranges::sort(masked_,
                      [&](int a, int b) { return std::pair(-confidence(a), a) < std::pair(-confidence(b), b); });
    confidences_.clear();
    for (const int i : masked_) confidences_.push_back(confidence(i));

    const bool forced = step_ >= steps() - 1 || masks == 1;
    int count = forced ? masks : count_unmasked(settings_, confidences_, steps() - step_);
    if (steering()) {
      const auto first_open = std::find(masked_.begin() + count, masked_.end(), guide_->pinned());
      if (first_open != masked_.end()) std::iter_swap(first_open, masked_.begin() + count++);
    }
    for (const int i : std::span(masked_).first(count)) block_[i] = picks_[i].token;
    masked_.erase(masked_.begin(), masked_.begin() + count);
    std::ranges::sort(masked_);
    ++step_;

    Counters& counters = sequence_.counters;
    counters.denoise_passes += 1;
    counters.blend_passes += settings_.ar_weight > 0;
    counters.forced_steps += forced;
    counters.head_rows += masks;
    counters.unmasked += count;
  }

  void follow_grammar() {
    const bool stale = guide_->pin(picks_, [this](int i) { return !std::ranges::binary_search(masked_, i); });
    const int pinned = guide_->pinned();
    for (int i = 0; i < pinned; ++i) block_[i] = picks_[i].token;
    std::erase_if(masked_, [pinned](int i) { return i < pinned; });
    if (!stale) return;
    std::fill(block_.begin() + pinned, block_.end(), mask_);
    masked_.resize(block_.size() - pinned);
    std::iota(masked_.begin(), masked_.end(), pinned);
  }

  // Whether a stop token has no mask before it, so that the rest of the block does not matter.
  bool has_settled_end() const {
    return sequence_.settings().ends_at_stop_token &&
           std::any_of(block_.begin(), block_.begin() + masked_.front(),
                       [&](Token token) { return sequence_.is_stop(token); });
  }

  void show() {
    cells_.clear();
    for (const Score& pick : picks_) cells_.push_back({pick.token, /*settled=*/true});
    for (const int i : masked_) cells_[i].settled = false;
    sequence_.show(cells_, step_, std::max(step_, steps()));
  }

  const MaskedSettings& settings_;
  Token mask_;
  GivenRows given_;
  std::vector<Token> block_;
  std::vector<Score> picks_;  // For each position, the pick that settled it, or else the latest.
  std::vector<int> masked_;   // Ascending. A list, since an anchor may itself be the mask token.
  int step_ = 0;
  HiddenRows causal_;
  std::vector<float> confidences_;
  std::vector<DraftCell> cells_;
  std::optional<Guide> guide_;
};

// The double that prints as a setting was written: 0.45, not 0.449999988.
double as_written(float value) { return std::round(value * 1e6) / 1e6; }

void report_masked(const Outcome& outcome, Statistics& stats) {
  const Sequence& sequence = outcome.sequence;
  const Counters& counters = sequence.counters;
  if (sequence.grammar()) stats["diffusion_steered"] = sequence.steered;
  constexpr std::array<const char*, 5> kRuleNames = {"native", "fixed", "confidence_threshold_ref",
                                                     "confidence_threshold_bound", "cumulative_error"};
  const MaskedSettings& masked = sequence.settings().masked;
  stats["diffusion_sampler"] = kRuleNames[static_cast<size_t>(masked.rule)];
  if (masked.rule == UnmaskRule::kBound) stats["diffusion_min_threshold"] = as_written(masked.min_threshold);
  stats["diffusion_sampling_scaling_factor"] = as_written(masked.factor());
  stats["diffusion_transformers_parity"] = masked.parity.value_or(masked.rule == UnmaskRule::kNative);
  stats["diffusion_head_scoring"] = masked.chunked_head ? "chunked_masked" : "project_full_logits";
  stats["diffusion_blocks"] = counters.blocks;
  stats["diffusion_denoise_nfe"] = counters.denoise_passes;
  stats["diffusion_post_block_nfe"] = counters.commit_passes;
  stats["diffusion_mixed_ar_forwards"] = counters.blend_passes;
  stats["diffusion_total_nfe"] = counters.denoise_passes + counters.commit_passes + counters.blend_passes;
  stats["diffusion_argmax_only_steps"] = counters.forced_steps;
  stats["diffusion_confidence_steps"] = counters.denoise_passes - counters.forced_steps;
  stats["diffusion_masked_rows_scored"] = counters.head_rows;
  stats["diffusion_accepted_tokens"] = counters.unmasked;
  stats["diffusion_generated_tokens"] = int64_t{sequence.size() - sequence.prompt_size()};
  if (counters.denoise_passes > 0) {
    stats["diffusion_tokens_per_denoise_forward"] = ratio(counters.unmasked, counters.denoise_passes);
  }
}

}  // namespace

int count_unmasked(const MaskedSettings& settings, std::span<const float> confidences, int steps_left) {
  const int masks = static_cast<int>(confidences.size());
  const int most = std::min(masks, settings.max_transfer);
  if (!settings.threshold) return std::min(most, (masks + steps_left - 1) / steps_left);

  const float threshold = *settings.threshold;
  const auto log_of = [](float probability) { return std::log(std::max<double>(probability, 1e-12)); };
  double joint = log_of(confidences[0]);
  for (int rank = 1; rank < most; ++rank) {
    const float confidence = confidences[rank];
    const float by_rank = 1 - settings.factor() / (rank + 2);  // Rises with the rank.
    joint += log_of(confidence);
    bool accepted = confidence >= threshold;
    switch (settings.rule) {
      case UnmaskRule::kNative: break;
      case UnmaskRule::kFixed: accepted &= rank < settings.num_to_transfer; break;
      case UnmaskRule::kReference: accepted &= confidence >= by_rank; break;
      case UnmaskRule::kBound: accepted |= confidence >= std::max(settings.min_threshold, by_rank); break;
      case UnmaskRule::kCumulativeError: accepted = joint >= log_of(threshold); break;
    }
    if (!accepted) return rank;
  }
  return most;
}

constinit const Method kMaskedDiffusion{
    .id = "masked_diffusion",
    .name = "diffusion",
    .mode = "diffusion",
    .make = [](const DecodeContext& context, Sequence& sequence) -> std::unique_ptr<Decoder> {
      return std::make_unique<MaskedDecoder>(context, sequence);
    },
    .rows_per_pass = [](const Settings& settings,
                        const TargetTraits&) { return head_rows(settings, settings.masked.block_length); },
    .extra_bytes =
        [](const Settings& settings, const DecodeContext& context, int /*length*/, int /*chunk_rows*/) {
          const MaskedSettings& masked = settings.masked;
          return masked.ar_weight > 0 ? HiddenRows::bytes(masked.block_length, context.target.traits().hidden_size) : 0;
        },
    .report = report_masked};

}  // namespace stretto
