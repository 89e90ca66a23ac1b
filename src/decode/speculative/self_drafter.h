#pragma once

#include "decode/speculative/drafter.h"

namespace stretto {

// A diffusion model that drafts for itself: it guesses a block with a pass of its own, and then verifies it causally.
class SelfDrafter : public Drafter {
 public:
  explicit SelfDrafter(const DrafterContext& context) : context_(context) {}

  DrafterTraits traits() const final {
    const int block_size = context_.sequence.settings().masked.block_length;
    return {.kind = DraftKind::kSelf,
            .block_size = block_size,
            .max_block_size = block_size,
            .cost = DraftCost::kTargetPass,
            .adaptive = AdaptiveRule::kDoubling};
  }

  DraftOffer offer() final { return {context_.sequence.remaining() - 1}; }
  std::span<const Token> drafts() const final { return std::span(block_).subspan(1); }

 protected:
  ScoreRequest draft_request(const Row& row) const {
    return context_.sampler.draft(row.position, context_.noise_weight(traits().noise_weight));
  }

  DrafterContext context_;
  std::vector<Token> block_;  // The bonus token, and then masks or noise, which the passes turn into the drafts.
};

}  // namespace stretto
