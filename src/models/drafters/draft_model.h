// A model that guesses a target's next tokens, as the layers above see it.
#pragma once

#include "models/target.h"

namespace stretto {

enum class DraftKind { kNone, kNgram, kSelf, kDflash, kEagle3, kMtp, kModel, kDflash2, kDspark };

// How a draft model's passes lead to drafts.
enum class DraftStyle {
  kBlock,     // DFlash: the target's features become keys and values, and one pass fills a block of masks.
  kChain,     // EAGLE-3 and Qwen3.5's head: a step per draft from the target's features, over a cache of its own.
  kSharedKv,  // Gemma's assistant: the same over the target's cache.
  kPlain,     // An ordinary language model, which reads only tokens.
};

// What a round's drafts cost before they are verified.
enum class DraftCost {
  kDraftModel,  // Passes of the draft model, which the scheduler times.
  kTargetPass,  // A pass of the target over as many rows as it then verifies.
  kFree,
};

// The rule for the block size that a drafter was published with, which `draft_policy: adaptive` follows.
enum class AdaptiveRule { kFixed, kDoubling, kStepping, kExtending };

// All that the speculation loop and the block policies know of a drafter.
struct DrafterTraits {
  DraftKind kind = DraftKind::kNone;
  DraftStyle style = DraftStyle::kChain;
  bool takes_final_hidden = false;  // Whether its features are the target's Row::hidden, or else its Row::features.
  int feature_width = 0;
  int state_width = 0;     // Of the Row::hidden that a step passes to the next.
  int block_size = 0;      // Its authors' choice, which counts the bonus token.
  int max_block_size = 0;  // The largest that the `auto` policy tries.
  Token mask_token = kNoToken;
  bool predicts_next = false;  // Row j of a block gives the token at j + 1, not its own.
  DraftCost cost = DraftCost::kDraftModel;
  AdaptiveRule adaptive = AdaptiveRule::kFixed;
  float noise_weight = 1;        // The default of `draft_noise`, by measured acceptance (docs/methods.md).
  bool gives_trees = false;      // Whether its second choices can be verified beside its first ones.
  bool confidence_head = false;  // Whether Score::probability is its own estimate that a draft is right.
  bool stops_early = false;      // Whether it can be asked for one draft at a time.
  int vocab_size = 0;            // Of a plain model, whose padding may differ from the target's.
  int max_context = 0;           // Of a plain model.
};

class DraftModel : public Model {
 public:
  const DrafterTraits& traits() const { return traits_; }

 protected:
  DrafterTraits traits_;
};

}  // namespace stretto
