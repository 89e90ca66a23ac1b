#include "decode/diffusion/canvas_drafter.h"

#include <span>
#include <vector>

#include "decode/diffusion/canvas_diffusion.h"

namespace stretto {
namespace {

class CanvasDrafter final : public Drafter {
 public:
  explicit CanvasDrafter(const DrafterContext& context) : context_(context) {}

  DrafterTraits traits() const override {
    const int block_size = context_.sequence.settings().masked.block_length;
    return {.kind = DraftKind::kSelf,
            .block_size = block_size,
            .max_block_size = block_size,
            .cost = DraftCost::kTargetPass,
            .adaptive = AdaptiveRule::kDoubling};
  }

  DraftOffer offer() override { return {context_.sequence.remaining() - 1}; }

  void start(int count) override {
    const Sequence& sequence = context_.sequence;
    canvas_.assign(1, sequence.tokens().back());
    for (int i = 0; i < count; ++i) {
      canvas_.push_back(canvas_noise(sequence, context_.shared.target, sequence.size() + i, /*step=*/0));
    }
    denoised_ = count == 0;
  }

  // The rows have no self-conditioning, as in the first step of any canvas.
  void plan(Plan& plan) override {
    if (denoised_) return;
    SequenceCache& cache = context_.caches.target;
    const Segment segment{&context_.shared.target, &cache, Variant::kDecoder};
    for (Row& row : plan.add_block(segment, cache.length(), canvas_).subspan(1)) {
      plan.score(row, context_.sampler.draft(row.position, context_.noise_weight(traits().noise_weight)));
    }
  }

  void take(std::span<const Score> scores) override {
    for (size_t i = 0; i < scores.size(); ++i) canvas_[i + 1] = scores[i].token;
    denoised_ = true;
  }

  std::span<const Token> drafts() const override { return std::span(canvas_).subspan(1); }

 private:
  DrafterContext context_;
  std::vector<Token> canvas_;  // The sequence's last token, and then noise, which the step turns into the drafts.
  bool denoised_ = true;
};

}  // namespace

std::unique_ptr<Drafter> make_canvas_drafter(const DrafterContext& context) {
  return std::make_unique<CanvasDrafter>(context);
}

}  // namespace stretto
