// The rows of its reply that a request gives: pinned text, holes and drafts.
#pragma once

#include <span>

#include "decode/sequence.h"
#include "runtime/plan.h"

namespace stretto {

// Rows are counted from the end of the sequence so far, where the next block starts.
class GivenRows {
 public:
  explicit GivenRows(const Sequence& sequence);

  GivenRow operator[](int row) const;  // A hole, beyond what was given.
  bool is_pinned(int row) const { return (*this)[row].kind == GivenKind::kPinned; }

  // The rows worth putting in a block: those that the reply may still take, or more if given text lies beyond them.
  int rows_wanted() const;

  // Whether the reply's last `count` tokens, once one more is added, all come after the pinned ones.
  bool ends_in_free_tokens(int count) const { return emitted() + 1 - count >= pinned_end_; }

  // Keeps a row from ending the reply before its last pinned token, and from listing tokens that nobody will see.
  void restrict(int row, Plan& plan, ScoreRequest& request) const;

 private:
  int emitted() const { return sequence_.size() - sequence_.prompt_size(); }

  const Sequence& sequence_;
  std::span<const GivenRow> rows_;
  int pinned_end_ = 0;  // One past the last pinned row, from the start of the reply.
};

// The score of a token that the model did not choose. Its log-probability is 0.
inline Score given_score(Token token) { return {.token = token, .best = token}; }

// The most rows that the head may run for a block of `rows`.
inline int head_rows(const Settings& settings, int rows) {
  return rows * (1 + static_cast<int>(settings.sampling.logprob_tokens.size()));
}

// Takes `tokens` out of a request's candidates. Its log-probabilities stay as they were.
void forbid(std::span<const Token> tokens, Plan& plan, ScoreRequest& request);

}  // namespace stretto
