// The draft, verify, accept loop, which is plain decoding when there are no drafts.
//
// Between rounds the target has read all tokens but the last, the bonus token. A round runs it and the drafts in one
// causal pass. Each row picks exactly the token that plain decoding would, since random draws are keyed by position,
// and a draft stands if it equals the pick of the row that it follows.
#pragma once

#include <functional>
#include <memory>

#include "decode/method.h"
#include "decode/speculative/block_policy.h"
#include "decode/speculative/draft_tree.h"
#include "decode/speculative/drafter.h"

namespace stretto {

class SpeculativeDecoder final : public Decoder {
 public:
  using DrafterFactory = std::function<std::unique_ptr<Drafter>(const DrafterContext&)>;

  SpeculativeDecoder(const DecodeContext& context, Sequence& sequence, const DrafterFactory& make);

  void plan_drafter(Plan& plan) override;
  void plan(Plan& plan, int prefill_rows) override;
  void take(std::span<const Score> scores) override;
  bool uses_cost_model() const override;

 private:
  enum class Pending { kDrafts, kPrefill, kVerify };

  bool plan_drafts(Plan& plan);
  void start_round();
  void shape_drafts();
  void plan_verify(Plan& plan);
  void accept(std::span<const Score> scores);

  std::unique_ptr<Drafter> drafter_;  // Null for plain decoding, as is the policy.
  std::unique_ptr<BlockPolicy> policy_;
  bool round_started_ = false;
  Pending pending_ = Pending::kPrefill;
  int tree_size_ = 0;  // For this round; 0 is a chain.
  DraftTree tree_;
  std::vector<Token> path_tokens_;
  std::vector<int> path_;
  std::vector<DraftCell> cells_;
};

// Plain and speculative decoding.
extern const Method kAutoregressive;

}  // namespace stretto
