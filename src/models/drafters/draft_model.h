// A model that guesses a target's next tokens, as the layers above see it.
#pragma once

#include "models/target.h"

namespace stretto {

enum class DraftKind { kNone, kNgram, kSelf, kDflash, kEagle3, kMtp };

// How a drafter's passes turn the target's features into drafts.
enum class DraftStyle {
  kBlock,     // DFlash: features become keys and values, and one pass fills a block of masks.
  kChain,     // EAGLE-3 and Qwen3.5's head: a step per draft, over a cache of its own.
  kSharedKv,  // Gemma's assistant: a step per draft, over the target's cache.
};

struct DrafterTraits {
  DraftKind kind = DraftKind::kNone;
  DraftStyle style = DraftStyle::kChain;
  bool takes_final_hidden = false;  // The target's Row::hidden, or else its Row::features.
  int feature_width = 0;
  int state_width = 0;  // Of the Row::hidden that a step passes to the next.
  int block_size = 0;   // Its authors' choice, which counts the bonus token.
  int max_block_size = 0;
  Token mask_token = kNoToken;
  bool predicts_next = false;  // Row j of a block gives the token at j + 1, not its own.
};

class DraftModel : public Model {
 public:
  const DrafterTraits& traits() const { return traits_; }

 protected:
  DrafterTraits traits_;
};

}  // namespace stretto
