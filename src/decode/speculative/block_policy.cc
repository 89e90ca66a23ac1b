// The policies that follow a rule and no timings: `fixed`, and the forms of `adaptive`.

#include "decode/speculative/block_policy.h"

#include <algorithm>
#include <deque>

namespace stretto {
namespace {

class RulePolicy : public BlockPolicy {
 public:
  DraftBudget choose(const DraftOffer& offer) final {
    const int drafts = next_block_size(offer.drafts + 1) - 1;
    return {drafts, drafts > 0 ? offer.prior_acceptance : 0};
  }

 private:
  // From 1 to `largest`.
  virtual int next_block_size(int largest) const = 0;
};

class FixedPolicy final : public RulePolicy {
 public:
  explicit FixedPolicy(int block_size) : block_size_(block_size) {}

 private:
  int next_block_size(int largest) const override { return std::min(block_size_, largest); }

  int block_size_;
};

// Nemotron's rule: start at 8, double after a block that was all right, and halve after one that was half wrong.
class DoublingPolicy final : public RulePolicy {
 public:
  explicit DoublingPolicy(int block_size) : max_(block_size), min_(std::min(block_size, 8)), window_(min_) {}

  void observe(const DraftOutcome& outcome) override {
    if (outcome.drafted == 0) return;
    if (outcome.accepted == outcome.drafted) {
      window_ = std::min(2 * window_, max_);
    } else if (outcome.accepted + 1 <= std::max(1, (outcome.drafted + 1) / 2)) {
      window_ = std::max(window_ / 2, min_);
    }
  }

 private:
  int next_block_size(int largest) const override { return std::min(window_, largest); }

  int max_;
  int min_;
  int window_;
};

struct Round {
  int drafted = 0;
  int accepted = 0;
};

void remember(std::deque<Round>& rounds, const DraftOutcome& outcome, size_t limit) {
  rounds.push_back({outcome.drafted, outcome.accepted});
  if (rounds.size() > limit) rounds.pop_front();
}

// mlx-vlm's rule for DFlash: step the block down or up by the acceptance of the last 8 rounds.
class SteppingPolicy final : public RulePolicy {
 public:
  explicit SteppingPolicy(int block_size) : block_size_(block_size) {}

  void observe(const DraftOutcome& outcome) override { remember(rounds_, outcome, 8); }

 private:
  int next_block_size(int largest) const override {
    largest = std::min(block_size_, largest);
    if (rounds_.empty()) return largest;
    double drafted = 0;
    double accepted = 0;
    double whole = 0;
    for (const Round& round : rounds_) {
      drafted += round.drafted;
      accepted += round.accepted;
      whole += round.accepted == round.drafted;
    }
    const double rate = accepted / std::max(drafted, 1.0);
    int size = std::min(rounds_.back().drafted + 1, largest);
    if (rate < 0.3 || accepted / rounds_.size() < 2) {
      size = size >= 8 ? size / 2 : size - 2;
    } else if (rate < 0.5) {
      size -= 2;
    } else if (rate >= 0.85 && whole / rounds_.size() >= 0.75) {
      size += 2;
    }
    return std::clamp(size, std::min(largest, 4), largest);
  }

  int block_size_;
  std::deque<Round> rounds_;
};

// mlx-vlm's rule for Gemma's assistant: go beyond its own block size only while that one is mostly accepted whole.
class ExtendingPolicy final : public RulePolicy {
 public:
  ExtendingPolicy(int block_size, int own) : block_size_(block_size), own_(std::min(own, block_size)) {}

  void observe(const DraftOutcome& outcome) override { remember(rounds_, outcome, 32); }

 private:
  int next_block_size(int largest) const override {
    const auto whole = std::ranges::count_if(rounds_, [&](const Round& round) { return round.accepted >= own_ - 1; });
    const bool extends = rounds_.size() >= 8 && whole >= 0.65 * rounds_.size();
    return std::min(extends ? block_size_ : own_, largest);
  }

  int block_size_;
  int own_;
  std::deque<Round> rounds_;
};

}  // namespace

std::unique_ptr<BlockPolicy> make_block_policy(const SpeculationSettings& settings, const DrafterTraits& drafter,
                                               CostModel& costs) {
  const int fallback = settings.policy == DraftPolicy::kAuto ? drafter.max_block_size : drafter.block_size;
  const int block_size = settings.block_size > 0 ? settings.block_size : std::min(fallback, kMaxDraftBlock);
  if (settings.policy == DraftPolicy::kAuto) return make_auto_policy(drafter, block_size, costs);
  switch (settings.policy == DraftPolicy::kAdaptive ? drafter.adaptive : AdaptiveRule::kFixed) {
    case AdaptiveRule::kDoubling: return std::make_unique<DoublingPolicy>(block_size);
    case AdaptiveRule::kStepping: return std::make_unique<SteppingPolicy>(block_size);
    case AdaptiveRule::kExtending: return std::make_unique<ExtendingPolicy>(block_size, drafter.block_size);
    case AdaptiveRule::kFixed: break;
  }
  return std::make_unique<FixedPolicy>(block_size);
}

}  // namespace stretto
