// The heads of DFlash 2 and DSpark. The block's logits are computed once. The drafts are then picked one after another,
// each with a low-rank bias from the draft before it, so that they make a coherent path.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "models/drafters/dflash_config.h"

namespace stretto {

// With y a slot's final hidden state and e the previous draft's row of `predecessors_`, the bias is successors_ . m.
// DSpark has m = e. DFlash 2 has m = e * (projection_ . y), and admits only each slot's largest logits.
class PathHead {
 public:
  // `vocab_size` is the target's, and `head_size` that of the drafter's own head.
  PathHead(Loader& loader, const Config& keys, const DflashConfig& config, int vocab_size, int head_size);

  // Scores the rows of the pass that want it, which are the last ones of each block. `y` is F32, for the `blocks` rows.
  void score(Pass& pass, RowRange blocks, const Rows& y, const Scoring& head);

 private:
  // The scored rows of one block.
  struct Path {
    Token bonus = kNoToken;
    int first_row = 0;  // In `y`.
    int first_request = 0;
    int steps = 0;
  };

  void load_confidence(Loader& loader, const Config& keys, const std::string& module);
  void list_rows(const Pass& pass, std::span<const Path> paths, const Rows& y);
  void score_paths(Pass& pass, std::span<const Path> paths, const Rows& y, const Scoring& head);

  int hidden_size_;
  int rank_;  // 0 if there is no bias, as in a DSpark drafter that has only the confidence head.
  int top_k_;
  float logit_scale_;
  std::unique_ptr<Matrix> predecessors_;  // [vocabulary, rank].
  std::unique_ptr<Matrix> successors_;    // [head size, rank].
  std::unique_ptr<Matrix> projection_;    // [rank, hidden size]; optional.
  std::unique_ptr<Matrix> confidence_;    // Of y, or of y and e side by side; optional.
  float confidence_bias_ = 0;

  // Reused from pass to pass. Rows are listed step by step, so that each step is one range of them.
  std::vector<Path> paths_;
  std::vector<int> step_rows_;
  std::vector<const float*> states_;
  std::vector<Token> previous_;
  std::vector<DraftPick> picks_;
};

}  // namespace stretto
