// Holds a block of diffusion to the request's grammar.
//
// The guide checks a block's settled rows from the left, and pins those that are valid, which makes them final. While
// the model breaks no rule it does nothing else, so a reply that was valid anyway is unchanged. From the first token
// that the grammar rejects, it steers: the rows from there on are denoised again, the first open row is sampled under
// the grammar's token mask and accepted in every pass, and text that the grammar forces is filled in without a pass.
// The other rows are accepted in parallel, as before.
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
  // rows are stale, which they are once a token before them has been rejected or replaced.
  bool pin(std::span<Score> picks, const std::function<bool(int row)>& is_settled);

  // Call this before the block is emitted. The sequence records the steering only now: a request that is preempted
  // within a block denoises that block again, and must start it in the state in which it did the first time.
  void end_block();

 private:
  bool try_pin(Token token);

  Sequence& sequence_;
  Constraint& constraint_;
  bool steering_;
  std::vector<Token> pinned_;
};

}  // namespace stretto
