// Turns a request's sampling settings into what the head needs for one row.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "decode/constraint.h"
#include "decode/sequence.h"
#include "runtime/plan.h"

namespace stretto {

class Sampler {
 public:
  explicit Sampler(const Sequence& sequence);

  // For the token after the sequence so far and `drafts`, which the penalties and the grammar take as accepted.
  ScoreRequest next_token(Plan& plan, std::span<const Token> drafts = {});

  // For the token at `position` in the `step`-th pass over a block. Diffusion has a bias, but no penalties.
  ScoreRequest denoising(int position, int step) const;

  // For a guess at the token at `position`. It shares `noise_weight` of the draws that will decide that token.
  ScoreRequest draft(int position, float noise_weight) const;

  // Null if the reply is free.
  Constraint* constraint() { return constraint_ ? &*constraint_ : nullptr; }

 private:
  // The tokens that have a bias or a penalty, ascending.
  struct Table {
    std::vector<Adjustment> adjustments;
    std::vector<int> counts;  // In the reply.

    size_t find_or_add(Token token);
  };

  ScoreRequest unadjusted(int position, int step) const;
  static void suppress(Table& table, std::span<const Token> tokens);
  void count(Table& table, Token token, bool in_reply) const;

  const Sequence& sequence_;
  const SamplingSettings& settings_;
  bool penalizes_;
  Table table_;
  Table first_table_;  // For the first token of the reply, if the checkpoint suppresses some there.
  int counted_ = 0;    // Tokens of the sequence that are in the table.
  Table with_drafts_;
  std::optional<Constraint> constraint_;
};

}  // namespace stretto
