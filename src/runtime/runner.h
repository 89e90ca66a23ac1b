#pragma once

#include <deque>
#include <span>
#include <vector>

#include "runtime/pass.h"
#include "runtime/plan.h"

namespace stretto {

// Packs the segments of many plans into one pass per pass index and model, and waits for the device once.
class Runner {
 public:
  explicit Runner(Backend& backend) : pass_(backend) {}

  // Starts the plans, whose slots must be reserved. Nothing else may use the back end until `wait` returns.
  void submit(std::span<const Plan* const> plans);
  void wait();

  // What plan `index` asked for, in its own order.
  std::span<const Score> scores(size_t index) const;

  // Makes every row go through every layer, even if nothing wants its result.
  void keep_all_rows() { pass_.keeps_all_rows_ = true; }

  Scratch& scratch() { return pass_.scratch; }

 private:
  struct Part {
    size_t plan = 0;
    const Segment* segment = nullptr;
    size_t model = 0;  // By first appearance, so that the order of passes does not depend on addresses.
  };

  // A score that is followed, on the device, by one for each of its segment's listed tokens.
  struct Listing {
    size_t score = 0;  // In `scores_`.
    int tokens = 0;
    int alternatives = 0;
  };

  void queue_pass(std::span<const Plan* const> plans, std::span<const Part> parts);
  int queue_score(const ScoreRequest& request);  // For the next row of the pass; returns its index on the device.
  void queue_listing(size_t score, std::span<const Token> tokens, int alternatives);

  Pass pass_;
  std::vector<Part> parts_;
  std::vector<const Model*> models_;
  std::vector<size_t> first_score_;  // Of each plan in `scores_`, and the end.
  std::vector<int> device_index_;    // For each of `scores_`, where the back end puts it.
  int queued_scores_ = 0;
  std::vector<Listing> listings_;
  std::deque<Adjustment> forced_;  // What the listed tokens' requests point to.
  std::vector<Score> scores_;
};

}  // namespace stretto
