// A method of generation, as a state machine: plan some rows, take their scores, emit tokens. A decoder never sees a
// tensor, a device or another request.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cache/prefix_cache.h"
#include "decode/prompt_images.h"
#include "decode/sampler.h"
#include "decode/sequence.h"
#include "models/drafters/draft_model.h"
#include "models/target.h"
#include "runtime/plan.h"

namespace stretto {

class CostModel;
class ReplyStore;

// What all requests share.
struct DecodeContext {
  Target& target;
  DraftModel* draft_model;  // May be null.
  CachePool& pool;
  CostModel& costs;
  ReplyStore* replies = nullptr;  // Finished replies, for lookup drafting. Null when the prefix cache is off.
};

// Planning may throw CacheFull and be called again, so only `take` moves a decoder on.
class Decoder {
 public:
  Decoder(const DecodeContext& context, Sequence& sequence);
  virtual ~Decoder() = default;

  // Rows for the draft model, if any are due. These run first, so that all requests meet in the target's pass.
  virtual void plan_drafter(Plan& /*plan*/) {}

  // Rows for the target. A prefill takes at most `prefill_rows`, so the plan may stay empty. It rounds that up where it
  // cannot be cut: to the end of an image, or of a block of a model whose prompt attention is not causal.
  virtual void plan(Plan& plan, int prefill_rows) = 0;

  // Hands the scores of the prompt's own tokens to the sequence, and returns the others, which are for `take`.
  std::span<const Score> take_prompt_scores(std::span<const Score> scores);

  // The scores that the last plan asked for.
  virtual void take(std::span<const Score> scores) = 0;

  // Whether the number of its rows is chosen by the cost model.
  virtual bool uses_cost_model() const { return false; }

  // Whether it is still prefilling the tokens that the sequence had when it was made.
  bool prefilling() const { return caches.target.length() < initial_size_; }

  // The rows that its prefill still has to run.
  int prefill_rows_left() const { return prefilling() ? tokens_to_prefill() : 0; }

  // Whether its pages may go to the prefix cache, and come from it. A block that straddles two pages would make the KV
  // of the first depend on the tokens of the second.
  bool shares_prefixes() const { return kPageSlots % prompt_block_ == 0; }

  Caches caches;
  PromptImages images;

  // Lengths that a prefill does not run past in one pass, so that a recurrent state can be stored there.
  std::vector<int> pauses;

 protected:
  Segment target_segment(Variant variant = Variant::kBase);

  // The sequence's tokens that are not in the target's cache. Those of an incomplete prompt block do not count, since
  // their KV depends on tokens that are still to come.
  int tokens_to_prefill() const { return prefill_end() - caches.target.length(); }

  // Plans rows for the next of them, with the cells of any images. `commit_prefill` commits them.
  std::span<Row> plan_prefill(Plan& plan, int prefill_rows);
  void commit_prefill();

  DecodeContext context_;
  Sequence& sequence_;
  Sampler sampler_;

 private:
  int prefill_end() const { return sequence_.size() / prompt_block_ * prompt_block_; }
  int chunk_end(int prefill_rows) const;
  void score_prompt(Plan& plan, std::span<Row> rows);

  int prompt_block_;  // The family's, at the length that the request gives it.
  int initial_size_;
  int planned_rows_ = 0;
  int prompt_scores_ = 0;  // Asked for in the last plan.
};

}  // namespace stretto
