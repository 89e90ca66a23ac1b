// The block that LLaDA2 or SDAR is denoising, and the rules by which each pass changes it.
//
// A pass fills the masks that it is surest of. With editing (LLaDA2.1) it also rewrites filled rows, and passes go on
// after the last mask. In LLaDA2.2 a row may write a command instead of a token, which deletes the row or inserts a
// mask before it.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "backend/scoring.h"
#include "decode/diffusion/counters.h"
#include "decode/diffusion/given_rows.h"
#include "models/target.h"

namespace stretto {

// Whether a request lets the model insert and delete rows.
inline bool moves_rows(const MaskedSettings& settings, const TargetTraits& target) {
  return settings.editing_threshold && target.delete_token != kNoToken;
}

// Its rows are those of the block that lie after the sequence so far.
class OpenBlock {
 public:
  // What the next pass must score.
  struct Query {
    int row = 0;
    std::vector<Token> forbidden;
  };

  OpenBlock(const MaskedSettings& settings, const TargetTraits& target, const GivenRows& given, int size);

  int size() const { return static_cast<int>(picks_.size()); }
  int step() const { return step_; }
  int most_steps() const;
  bool finished() const { return finished_; }

  bool is_masked(int row) const { return states_[row] == State::kMask || states_[row] == State::kNewMask; }
  Token input(int row) const { return is_masked(row) ? target_.mask_token : picks_[row].token; }

  // For each row, the score with which it was last written. A masked row has its latest guess.
  std::span<Score> picks() { return picks_; }

  std::vector<Query> queries() const;

  // Takes the scores of `queries`. The row `must_fill`, if it is masked, is filled whatever its confidence.
  void take(std::span<const Score> scores, int must_fill, DiffusionCounters& counters);

  // For a grammar. The first `count` rows become final, and with `restart` all others become masks again.
  void fix(int count, bool restart);
  void keep_rows_in_place() { moves_rows_ = false; }

 private:
  enum class State : uint8_t {
    kFixed,
    kFilled,
    kMask,     // One of those that the block started with.
    kNewMask,  // Made by a command.
  };

  struct Write {
    int row = 0;
    Score score;
  };

  int count(State state) const;
  std::vector<Token> commands() const;
  void choose_fills(int must_fill);
  void choose_edits(std::span<const Score> scores);
  void veto_writes();
  void apply_writes(DiffusionCounters& counters);

  const MaskedSettings& settings_;
  const TargetTraits& target_;
  bool moves_rows_;
  std::vector<Score> picks_;
  std::vector<State> states_;
  int step_ = 0;
  int post_steps_ = 0;
  bool last_step_ = false;
  bool finished_ = false;
  std::vector<Write> writes_;  // Of the present step.

  // Insertion and deletion can go round in circles, which these detect and break.
  std::set<std::vector<Token>> past_inputs_;
  std::vector<std::vector<Token>> past_writes_;  // By row.
  std::vector<Query> vetoes_;                    // Rows that must be scored again before the step's writes are applied.
};

}  // namespace stretto
