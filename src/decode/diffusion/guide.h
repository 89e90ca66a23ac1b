// Holds a block of diffusion to the request's grammar.
//
// The block's valid prefix is pinned: those rows are final. As long as the model breaks no rule, that is all, so a
// reply that was valid anyway is unchanged. From the first token that the grammar rejects, the guide steers: what
// follows it is denoised again, the first open row picks only among allowed tokens and is settled in every pass, and
// text that the grammar forces is filled in without a pass. The other rows settle in parallel as before.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "decode/constraint.h"

namespace stretto {

class Guide {
 public:
  Guide(Sequence& sequence, Constraint& constraint)
      : sequence_(sequence), constraint_(constraint), steering_(sequence.steered) {}

  bool steering() const { return steering_; }
  void start_steering() { steering_ = true; }
  int pinned() const { return static_cast<int>(pinned_.size()); }

  // Whether the pinned rows are all that the reply takes of a block of this size.
  bool has_pinned_all(int size) const;

  // While steering, limits the first open row's request to the tokens that may come there.
  void restrict(int row, const Plan& plan, ScoreRequest& request);

  // Pins settled rows for as long as they are valid, and writes forced tokens into `picks`. Returns whether the open
  // rows are stale, having been denoised behind a token that is no longer there.
  bool pin(std::span<Score> picks, const std::function<bool(int row)>& is_settled);

  // Before the block is emitted. Only now does the sequence learn of the steering, so that a new decoder, which starts
  // the same block again, also starts it in the same way.
  void end_block();

 private:
  bool try_pin(Token token);

  Sequence& sequence_;
  Constraint& constraint_;
  bool steering_;
  std::vector<Token> pinned_;
};

}  // namespace stretto
