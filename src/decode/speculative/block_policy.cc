#include "decode/speculative/block_policy.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <deque>

namespace stretto {
namespace {

class FixedPolicy final : public BlockPolicy {
 public:
  explicit FixedPolicy(int block_size) : block_size_(block_size) {}

  int choose(const DraftOffer& offer) override { return std::min(block_size_ - 1, offer.drafts); }

 private:
  int block_size_;
};

// Nemotron's rule: start at 8, double after a block that was all right, and halve after one that was half wrong.
class DoublingPolicy final : public BlockPolicy {
 public:
  explicit DoublingPolicy(int block_size) : max_(block_size), min_(std::min(block_size, 8)), window_(min_) {}

  int choose(const DraftOffer& offer) override { return std::min(window_ - 1, offer.drafts); }

  void observe(int drafted, int accepted) override {
    if (drafted == 0) return;
    if (accepted == drafted) {
      window_ = std::min(2 * window_, max_);
    } else if (accepted + 1 <= std::max(1, (drafted + 1) / 2)) {
      window_ = std::max(window_ / 2, min_);
    }
  }

 private:
  int max_;
  int min_;
  int window_;
};

struct Round {
  int drafted = 0;
  int accepted = 0;
};

void remember(std::deque<Round>& rounds, Round round, size_t limit) {
  rounds.push_back(round);
  if (rounds.size() > limit) rounds.pop_front();
}

// mlx-vlm's rule for DFlash: step the block down or up by the acceptance of the last 8 rounds.
class SteppingPolicy final : public BlockPolicy {
 public:
  explicit SteppingPolicy(int block_size) : block_size_(block_size) {}

  int choose(const DraftOffer& offer) override {
    const int largest = std::min(block_size_, offer.drafts + 1);
    if (rounds_.empty()) return largest - 1;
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
    return std::clamp(size, std::min(largest, 4), largest) - 1;
  }

  void observe(int drafted, int accepted) override { remember(rounds_, {drafted, accepted}, 8); }

 private:
  int block_size_;
  std::deque<Round> rounds_;
};

// mlx-vlm's rule for Gemma's assistant: go beyond its own block size only while that one is mostly accepted whole.
class ExtendingPolicy final : public BlockPolicy {
 public:
  ExtendingPolicy(int block_size, int own) : block_size_(block_size), own_(std::min(own, block_size)) {}

  int choose(const DraftOffer& offer) override {
    const auto whole = std::ranges::count_if(rounds_, [&](const Round& round) { return round.accepted >= own_ - 1; });
    const bool extends = rounds_.size() >= 8 && whole >= 0.65 * rounds_.size();
    return std::min((extends ? block_size_ : own_) - 1, offer.drafts);
  }

  void observe(int drafted, int accepted) override { remember(rounds_, {drafted, accepted}, 32); }

 private:
  int block_size_;
  int own_;
  std::deque<Round> rounds_;
};

// Picks the block with the most expected tokens per second, taking each draft to be right with one probability p if
// those before it were. It prices a block as if all the requests that follow the costs chose it, since they share the
// pass. Where no block pays it drafts nothing, and probes at growing intervals.
class AutoPolicy final : public BlockPolicy {
 public:
  AutoPolicy(DraftKind kind, int block_size, CostModel& costs) : kind_(kind), block_size_(block_size), costs_(costs) {}

  int choose(const DraftOffer& offer) override {
    const int most = std::min(block_size_ - 1, offer.drafts);
    level_ = &levels_[offer.level];
    pool_ = static_cast<int>(kind_) * DraftOffer::kQualityLevels + offer.level;
    if (level_->seen.trials == 0) level_->seen = {kPriorTrials * offer.prior_acceptance, kPriorTrials};
    if (most == 0 || !costs_.has_timings()) return 0;
    if (const int drafts = best_drafts(acceptance(), most); drafts > 0) {
      level_->probe_step = 0;
      return drafts;
    }
    return probe_is_due() && best_drafts(kOptimisticAcceptance, most) > 0 ? std::min(most, kProbeDrafts) : 0;
  }

  // With the bonus token, these sizes fill a GPU's row tiles.
  int affordable_tree(int drafts) const override {
    const double limit = kMaxTreeCost * costs_.pass_seconds(drafts + 1).value_or(0);
    for (const int nodes : {63, 31}) {
      if (const auto seconds = costs_.pass_seconds(nodes + 1); nodes > drafts && seconds && *seconds <= limit)
        return nodes;
    }
    return 0;
  }

  bool prefers_tree(int drafts, double chain_kept, int nodes, double tree_kept) const override {
    const auto rate = [&](int rows, double kept) {
      return (1 + kept) / (costs_.pass_seconds(rows).value_or(0) + costs_.drafting_seconds(drafts).value_or(0));
    };
    return rate(nodes + 1, tree_kept) > kMinGain * rate(drafts + 1, chain_kept);
  }

  void observe(int drafted, int accepted) override {
    Acceptance& seen = level_->seen;
    if (drafted > 0) {
      // Drafts after the first wrong one say nothing. Evidence from before a pause counts for less.
      const double kept = level_->probe_step > 0 ? kKeptOverPause : kKeptPerRound;
      seen = {kept * seen.hits + accepted, kept * seen.trials + std::min(accepted + 1, drafted)};
      if (accepted == drafted) level_->probe_interval = kMinProbeInterval;
    }
    costs_.share(pool_, seen);
  }

 private:
  static constexpr double kPriorTrials = 2;
  static constexpr double kKeptPerRound = 0.96;
  static constexpr double kKeptOverPause = 0.6;
  static constexpr double kMinGain = 1.02;  // Timings are not exact, and plain decoding is the safe side.
  static constexpr double kClearDeviations = 3;
  static constexpr double kMaxTreeCost = 1.2;
  static constexpr double kOptimisticAcceptance = 0.9;
  static constexpr int kProbeDrafts = 2;
  static constexpr int kMinProbeInterval = 8;
  static constexpr int kMaxProbeInterval = 128;

  struct LevelState {
    Acceptance seen;
    int probe_interval = kMinProbeInterval;
    int64_t probe_step = 0;  // 0 while drafting pays.
  };

  // A request takes the batch's rate unless its own clearly differs. Luck would otherwise scatter the block sizes, and
  // the pass would have another number of rows than was priced, and a new one at every step.
  double acceptance() const {
    const Acceptance& own = level_->seen;
    const Acceptance all = costs_.pooled(pool_);
    if (all.trials == 0) return own.rate();
    const double variance = all.rate() * (1 - all.rate()) / own.trials;
    return std::abs(own.rate() - all.rate()) <= kClearDeviations * std::sqrt(variance) ? all.rate() : own.rate();
  }

  int best_drafts(double acceptance, int most) const {
    int best = 0;
    double best_rate = kMinGain / costs_.pass_seconds(1).value_or(0);
    double tokens = 1;
    double all_right = 1;
    for (int drafts = 1; drafts <= most; ++drafts) {
      all_right *= acceptance;
      tokens += all_right;
      // Blocks of 2, 3, 4, 6, 8, 12 and so on lose under 1% to any other, and leave few sizes to time and to capture.
      const unsigned block = drafts + 1;
      if (drafts < most && !std::has_single_bit(block % 3 == 0 ? block / 3 : block)) continue;
      const std::optional<double> verify = costs_.pass_seconds(drafts + 1);
      const std::optional<double> draft = kind_ == DraftKind::kNgram  ? 0.0
                                          : kind_ == DraftKind::kSelf ? verify
                                                                      : costs_.drafting_seconds(drafts);
      if (!verify || !draft) break;
      if (const double rate = tokens / (*verify + *draft); rate > best_rate) {
        best = drafts;
        best_rate = rate;
      }
    }
    return best;
  }

  // Probes fall on multiples of a power of two, so that idle requests share the drafter's pass.
  bool probe_is_due() {
    const bool due = level_->probe_step > 0 && costs_.step() >= level_->probe_step;
    if (due) level_->probe_interval = std::min(2 * level_->probe_interval, kMaxProbeInterval);
    if (due || level_->probe_step == 0) {
      level_->probe_step = (costs_.step() / level_->probe_interval + 1) * level_->probe_interval;
    }
    return due;
  }

  DraftKind kind_;
  int block_size_;
  CostModel& costs_;
  std::array<LevelState, DraftOffer::kQualityLevels> levels_;
  LevelState* level_ = nullptr;  // Of the present round, as is the pool.
  int pool_ = 0;
};

}  // namespace

std::unique_ptr<BlockPolicy> make_block_policy(const SpeculationSettings& settings, const DrafterTraits& drafter,
                                               CostModel& costs) {
  const DraftPolicy policy = settings.policy;
  const DraftKind kind = drafter.kind;
  const int fallback = policy == DraftPolicy::kAuto ? drafter.max_block_size : drafter.block_size;
  const int block_size = settings.block_size > 0 ? settings.block_size : std::min(fallback, kMaxDraftBlock);
  if (policy == DraftPolicy::kAuto) return std::make_unique<AutoPolicy>(kind, block_size, costs);
  if (policy == DraftPolicy::kAdaptive) {
    if (kind == DraftKind::kSelf || kind == DraftKind::kNgram) return std::make_unique<DoublingPolicy>(block_size);
    if (kind == DraftKind::kDflash) return std::make_unique<SteppingPolicy>(block_size);
    if (drafter.style == DraftStyle::kSharedKv)
      return std::make_unique<ExtendingPolicy>(block_size, drafter.block_size);
  }
  return std::make_unique<FixedPolicy>(block_size);
}

}  // namespace stretto
