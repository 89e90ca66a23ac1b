// How many tokens to draft in each round.
#pragma once

#include <memory>

#include "decode/cost_model.h"
#include "decode/settings.h"

namespace stretto {

// What a drafter can offer for the coming round.
struct Outlook {
  static constexpr int kGrades = 4;

  int drafts = 0;  // At most.
  int grade = 0;   // Rounds of one grade are alike in how often their drafts are right.
  double prior_acceptance = 0.7;
};

class BlockPolicy {
 public:
  virtual ~BlockPolicy() = default;

  // From 0 to outlook.drafts.
  virtual int choose(const Outlook& outlook) = 0;
  virtual void observe(int /*drafted*/, int /*accepted*/) {}
};

std::unique_ptr<BlockPolicy> make_block_policy(const SpeculationSettings& settings, const DrafterTraits& drafter,
                                               const CostModel& costs);

}  // namespace stretto
