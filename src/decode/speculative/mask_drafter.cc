// A masked diffusion model drafts for itself by filling a block of masks.

#include <algorithm>
#include <cmath>

#include "decode/speculative/self_drafter.h"

namespace stretto {
namespace {

class MaskDrafter final : public SelfDrafter {
 public:
  explicit MaskDrafter(const DrafterContext& context)
      : SelfDrafter(context),
        settings_(context.sequence.settings().speculation),
        mask_(context.shared.target.traits().mask_token) {}

  void start(int count) override {
    block_.assign(count + 1, mask_);
    block_.front() = context_.sequence.tokens().back();
    masked_.clear();
    for (int i = 1; i <= count; ++i) masked_.push_back(i);
  }

  void plan(Plan& plan) override {
    if (masked_.empty()) return;
    SequenceCache& cache = context_.caches.target;
    const Segment segment{&context_.shared.target, &cache, settings_.lora ? Variant::kDraft : Variant::kBase};
    const std::span<Row> rows = plan.add_block(segment, cache.length(), block_);
    for (const int i : masked_) {
      ScoreRequest request = draft_request(rows[i]);
      request.excluded = mask_;
      plan.score(rows[i], request);
    }
  }

  // Fills the masks that reach the threshold, and always the most confident one.
  void take(std::span<const Score> scores) override {
    const Score* surest = &*std::ranges::max_element(scores, {}, &Score::logprob);
    size_t left = 0;
    for (size_t i = 0; i < scores.size(); ++i) {
      if (&scores[i] == surest || std::exp(scores[i].logprob) >= settings_.threshold) {
        block_[masked_[i]] = scores[i].token;
      } else {
        masked_[left++] = masked_[i];
      }
    }
    masked_.resize(left);
  }

 private:
  const SpeculationSettings& settings_;
  Token mask_;
  std::vector<int> masked_;
};

}  // namespace

std::unique_ptr<Drafter> make_mask_drafter(const DrafterContext& context) {
  return std::make_unique<MaskDrafter>(context);
}

}  // namespace stretto
