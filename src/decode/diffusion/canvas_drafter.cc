#include "decode/diffusion/canvas_drafter.h"

#include <span>

#include "decode/diffusion/canvas_diffusion.h"
#include "decode/speculative/self_drafter.h"

namespace stretto {
namespace {

class CanvasDrafter final : public SelfDrafter {
 public:
  using SelfDrafter::SelfDrafter;

  void start(int count) override {
    const Sequence& sequence = context_.sequence;
    block_.assign(1, sequence.tokens().back());
    for (int i = 0; i < count; ++i) {
      block_.push_back(canvas_noise(sequence, context_.shared.target, sequence.size() + i, /*step=*/0));
    }
    denoised_ = count == 0;
  }

  // The rows have no self-conditioning, as in the first step of any canvas.
  void plan(Plan& plan) override {
    if (denoised_) return;
    SequenceCache& cache = context_.caches.target;
    const Segment segment{&context_.shared.target, &cache, Variant::kDecoder};
    for (Row& row : plan.add_block(segment, cache.length(), block_).subspan(1)) {
      plan.score(row, draft_request(row));
    }
  }

  void take(std::span<const Score> scores) override {
    for (size_t i = 0; i < scores.size(); ++i) block_[i + 1] = scores[i].token;
    denoised_ = true;
  }

 private:
  bool denoised_ = true;
};

}  // namespace

std::unique_ptr<Drafter> make_canvas_drafter(const DrafterContext& context) {
  return std::make_unique<CanvasDrafter>(context);
}

}  // namespace stretto
