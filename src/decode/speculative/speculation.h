// The draft, verify, accept loop, which is plain decoding when there are no drafts.
//
// Between rounds the target has read all tokens but the last, the bonus token. A round runs it and the drafts in one
// causal pass. Each row picks exactly the token that plain decoding would, since random draws are keyed by position,
// and a draft stands if it equals the pick of the row that it follows.
//
// A request may have several sources of drafts: its drafter, lookup beside it, and its `prediction`. Each round
// verifies the drafts of the one that promises the most.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "decode/method.h"
#include "decode/speculative/block_policy.h"
#include "decode/speculative/draft_tree.h"
#include "decode/speculative/drafter.h"

namespace stretto {

class SpeculativeDecoder final : public Decoder {
 public:
  using DrafterFactory = std::function<std::unique_ptr<Drafter>(const DrafterContext&)>;

  // `make` gives the drafter of the request's kind, or null.
  SpeculativeDecoder(const DecodeContext& context, Sequence& sequence, const DrafterFactory& make);

  void plan_drafter(Plan& plan) override;
  void plan(Plan& plan, int prefill_rows) override;
  void take(std::span<const Score> scores) override;
  bool uses_cost_model() const override;

 private:
  enum class Pending { kDrafts, kPrefill, kVerify };

  struct Source {
    std::unique_ptr<Drafter> drafter;
    DrafterTraits traits;
    std::unique_ptr<BlockPolicy> policy;
    DraftTally* tally = nullptr;  // If it has statistics of its own.
    double preference = 1;        // A factor on its merit, which decides close calls.
    DraftBudget budget;           // For this round.
  };

  bool target_is_recurrent() const { return context_.target.cache_layout().state_bytes > 0; }
  void add_source(std::unique_ptr<Drafter> drafter, DraftTally* tally);
  void start_round();
  void choose_source();
  bool plan_drafts(Plan& plan);
  void take_drafts(std::span<const Score> scores);
  void shape_drafts();
  void plan_verify(Plan& plan);
  void accept(std::span<const Score> scores);
  void observe(const Source& source, std::span<const Score> scores);
  void warn_if_useless(const DrafterTraits& drafter, bool first_draft_right);

  // Empty for plain decoding. Only the first may have rows to run, since the others are free.
  std::vector<Source> sources_;
  bool first_drafted_last_ = false;  // Whether the first source made the last round's drafts.

  bool round_started_ = false;
  Pending pending_ = Pending::kPrefill;
  Source* chosen_ = nullptr;      // For this round.
  int tree_size_ = 0;             // For this round; 0 is a chain.
  std::span<const Token> chain_;  // The chosen source's drafts that are verified, or its best ones if a tree is.
  std::vector<SideDraft> sides_;
  DraftTree tree_;
  std::vector<Token> path_tokens_;
  std::vector<int> path_;
  std::vector<DraftCell> cells_;
};

// Plain and speculative decoding.
extern const Method kAutoregressive;

}  // namespace stretto
