// A request's grammar, asked about tokens that might follow its sequence. Every answer depends on the tokens alone, so
// it does not matter what was asked before, or whether the decoder is new.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "decode/sequence.h"
#include "grammar/grammar.h"
#include "runtime/plan.h"

namespace stretto {

class Constraint {
 public:
  // The sequence must have a grammar.
  explicit Constraint(const Sequence& sequence);

  bool allows(std::span<const Token> tokens);

  // For a row of `plan` that picks the token after `tokens`. If those break the grammar, nothing can use its pick, and
  // the mask is empty, which allows all.
  std::span<const uint32_t> mask_after(std::span<const Token> tokens, const Plan& plan);

  // What the grammar leaves no choice about after `tokens`, which it must allow.
  std::vector<Token> forced_after(std::span<const Token> tokens);

 private:
  // Moves the matcher along `path` for as long as it may.
  bool walk(std::span<const Token> path);

  const Sequence& sequence_;
  Matcher matcher_;
  int behind_;                               // The matcher has passed this many tokens of the sequence,
  std::vector<Token> ahead_;                 // and then these.
  std::deque<std::vector<uint32_t>> masks_;  // By the row's score in its plan.
};

}  // namespace stretto
