// How many tokens to draft in each round.
#pragma once

#include <memory>

#include "decode/cost_model.h"
#include "decode/settings.h"

namespace stretto {

// What a drafter can offer for the coming round.
struct DraftOffer {
  static constexpr int kQualityLevels = 4;

  int drafts = 0;  // At most.
  int level = 0;   // Rounds of one level are alike in how often their drafts are right.
  double prior_acceptance = 0.7;
};

class BlockPolicy {
 public:
  virtual ~BlockPolicy() = default;

  // From 0 to offer.drafts.
  virtual int choose(const DraftOffer& offer) = 0;

  // The largest tree that costs little more than a chain of `drafts`, in nodes; 0 if there is none.
  virtual int affordable_tree(int /*drafts*/) const { return 0; }

  // Whether a tree is expected to give more tokens per second than the chain, given the drafts that each would keep.
  virtual bool prefers_tree(int /*drafts*/, double /*chain_kept*/, int /*nodes*/, double /*tree_kept*/) const {
    return false;
  }

  virtual void observe(int /*drafted*/, int /*accepted*/) {}
};

std::unique_ptr<BlockPolicy> make_block_policy(const SpeculationSettings& settings, const DrafterTraits& drafter,
                                               CostModel& costs);

}  // namespace stretto
