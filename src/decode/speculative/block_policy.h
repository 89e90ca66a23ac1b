// How many tokens to draft in each round.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "decode/cost_model.h"
#include "decode/settings.h"

namespace stretto {

// What a drafter can offer for the coming round.
struct DraftOffer {
  static constexpr int kQualityLevels = 10;

  int drafts = 0;  // At most.
  int level = 0;   // Rounds of one level are alike in how often their drafts are right, and are tracked together.
  double prior_acceptance = 0.7;
};

// What a policy makes of an offer.
struct DraftBudget {
  int drafts = 0;         // How many to make; no more than were offered.
  double merit = 0;       // Of a request's sources of drafts, the one with the most gets the round.
  bool stepwise = false;  // Whether to make them one at a time, for as long as `wants_more` says.
};

// A drafter's second or later choice at one position of its chain. It is verified as a leaf of a tree.
struct SideDraft {
  int depth = 0;  // The index of the chain's draft that it would replace.
  Token token = kNoToken;
  float share = 0;  // The chance that it is right if the chain first goes wrong there.
};

// How a round's drafts compare with the tokens that the target picked.
struct DraftOutcome {
  int drafted = 0;   // If all that could be compared were right, only those count.
  int accepted = 0;  // The leading ones that were right.
  std::span<const float> confidences;
};

class BlockPolicy {
 public:
  virtual ~BlockPolicy() = default;

  virtual DraftBudget choose(const DraftOffer& offer) = 0;

  // Whether another draft is worth making, given the drafter's confidence in each of those so far.
  virtual bool wants_more(std::span<const float> /*confidences*/) const { return true; }

  // How many of the `drafts` that were made are worth their rows. It also leaves in `sides` only those that are. The
  // drafter may have given none of them, and no `confidences`.
  virtual int worth_verifying(int drafts, std::span<const float> /*confidences*/, std::vector<SideDraft>& sides) {
    sides.clear();
    return drafts;
  }

  // The largest tree that costs little more than a chain of `drafts`, in nodes; 0 if there is none.
  virtual int affordable_tree(int /*drafts*/) const { return 0; }

  // Whether a tree is expected to give more tokens per second than the chain, given the drafts that each would keep.
  virtual bool prefers_tree(int /*drafts*/, double /*chain_kept*/, int /*nodes*/, double /*tree_kept*/) const {
    return false;
  }

  // After each round for which `choose` was called, whether or not these drafts were the ones verified.
  virtual void observe(const DraftOutcome& /*outcome*/) {}
};

std::unique_ptr<BlockPolicy> make_block_policy(const SpeculationSettings& settings, const DrafterTraits& drafter,
                                               CostModel& costs);

// The policy `auto`, for blocks of up to `block_size`.
std::unique_ptr<BlockPolicy> make_auto_policy(const DrafterTraits& drafter, int block_size, CostModel& costs);

}  // namespace stretto
