// A method of generation, as a state machine: plan some rows, take their scores, emit tokens. A decoder never sees a
// tensor, a device or another request.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cache/prefix_cache.h"
#include "decode/sampler.h"
#include "decode/sequence.h"
#include "models/drafters/draft_model.h"
#include "runtime/plan.h"

namespace stretto {

class CostModel;

// What all requests share.
struct DecodeContext {
  Target& target;
  DraftModel* draft_model;  // May be null.
  CachePool& pool;
  CostModel& costs;
};

// Planning may throw CacheFull and be called again, so only `take` moves a decoder on.
class Decoder {
 public:
  Decoder(const DecodeContext& context, Sequence& sequence);
  virtual ~Decoder() = default;

  // Rows for the draft model, if any are due. These run first, so that all requests meet in the target's pass.
  virtual void plan_drafter(Plan& /*plan*/) {}

  // Rows for the target. A prefill takes at most `prefill_rows`, so the plan may stay empty.
  virtual void plan(Plan& plan, int prefill_rows) = 0;

  // The scores that the last plan asked for.
  virtual void take(std::span<const Score> scores) = 0;

  // Whether the number of its rows follows the cost model.
  virtual bool uses_cost_model() const { return false; }

  // Whether it is still reading the tokens that the sequence had when it was made.
  bool prefilling() const { return caches.target.length() < initial_size_; }

  Caches caches;

  // Lengths that a prefill does not run past in one pass, so that a recurrent state can be stored there.
  std::vector<int> pauses;

 protected:
  Segment target_segment(Variant variant = Variant::kBase) { return {&context_.target, &caches.target, variant}; }

  // The sequence's tokens that the target has not read.
  int tokens_to_prefill() const { return sequence_.size() - caches.target.length(); }

  // Plans causal rows for the next of them, with the cells of any images. `commit_prefill` commits them.
  std::span<Row> plan_prefill(Plan& plan, int prefill_rows);
  void commit_prefill();

  DecodeContext context_;
  Sequence& sequence_;
  Sampler sampler_;

 private:
  int chunk_end(int prefill_rows) const;
  void show_images(std::span<Row> rows, int begin, int end);

  int initial_size_;
  int planned_rows_ = 0;
  std::vector<HiddenRows> cells_;  // Of the images being read.
};

// The decoder for the sequence's settings.
std::unique_ptr<Decoder> make_decoder(const DecodeContext& context, Sequence& sequence);

}  // namespace stretto
