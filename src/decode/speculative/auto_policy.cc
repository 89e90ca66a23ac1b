// The policy `auto`: the block with the most expected tokens per second, from timed passes and observed acceptance.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <optional>

#include "decode/speculative/block_policy.h"

namespace stretto {
namespace {

constexpr double kMinGain = 1.02;  // Timings are not exact, and plain decoding is the safe side.
constexpr double kMaxTreeCost = 1.2;
constexpr double kNegligibleChance = 0.005;  // A draft that is this unlikely to be kept is not even priced.
constexpr double kUnknownSeconds = std::numeric_limits<double>::infinity();

// A request's estimate starts as a few trials at the rate that earlier requests had, and forgets old rounds.
constexpr double kPriorTrials = 2;
constexpr double kMaxInheritedTrials = 6;
constexpr double kDecayPerRound = 0.96;
constexpr double kDecayOverPause = 0.6;
constexpr double kHistoryDecay = 0.995;
constexpr double kClearDeviations = 3;

// While no block pays, a short one is tried now and then. The intervals are in steps.
constexpr double kOptimisticAcceptance = 0.9;
constexpr int kProbeDrafts = 2;
constexpr int kMinProbeInterval = 8;
constexpr int kMaxProbeInterval = 256;
constexpr double kProbeShare = 0.01;  // Probes that take no more than this share of the time count as cheap.

// Tenths, with the last one split in three, since much depends on how close to 1 a run of drafts is.
int confidence_bin(float confidence) {
  if (!(confidence > 0)) return 0;
  return static_cast<int>(std::min(confidence, 0.95F) * 10) + (confidence > 0.96F) + (confidence > 0.99F);
}

// Blocks of 2, 3, 4, 6, 8, 12 and so on lose under 1% to any other, and leave few sizes to time and to capture.
bool is_usual_block(unsigned size) { return std::has_single_bit(size % 3 == 0 ? size / 3 : size); }

// Before drafting, each draft is taken to be right with one probability if those before it were. Afterwards a drafter's
// confidences refine that. A block is priced as if every `auto` request chose it, since they share the pass.
class AutoPolicy final : public BlockPolicy {
 public:
  AutoPolicy(const DrafterTraits& drafter, int block_size, CostModel& costs)
      : drafter_(drafter), block_size_(block_size), costs_(costs) {}

  DraftBudget choose(const DraftOffer& offer) override {
    enter_level(offer);
    most_ = std::min(block_size_ - 1, offer.drafts);
    best_ = {};
    probing_ = false;
    if (most_ <= 0 || !costs_.has_timings()) return {};
    best_ = best_block(acceptance());
    if (best_.drafts > 0) {
      level_->probe_step = 0;
      // Stopping early saves a pass of the draft model only if no other request needs that pass.
      const bool stepwise = drafter_.stops_early && costs_.load().auto_requests == 1;
      return stepwise ? DraftBudget{most_, best_.merit, true} : best_;
    }
    // A free draft needs no row to be judged, since the target's next token shows whether it was right.
    if (drafter_.cost == DraftCost::kFree) return {1};
    probing_ = probe_is_due() && best_block(kOptimisticAcceptance).drafts > 0;
    return {probing_ ? std::min(most_, kProbeDrafts) : 0};
  }

  // Time is valued at the best block's tokens per second, so a draft must bring more tokens than its time would.
  bool wants_more(std::span<const float> confidences) const override {
    const int made = static_cast<int>(confidences.size());
    double all_right = 1;
    for (const float confidence : confidences) all_right *= calibrated(confidence);
    const double so_far = round_seconds(made);
    double tokens = 0;
    for (int drafts = made + 1; drafts <= most_ && all_right > kNegligibleChance; ++drafts) {
      all_right *= acceptance();
      tokens += all_right;
      if (tokens > best_.merit * (round_seconds(drafts) - so_far)) return true;
    }
    return false;
  }

  int worth_verifying(int drafts, std::span<const float> confidences, std::vector<SideDraft>& sides) override {
    if (best_.drafts == 0 || confidences.empty()) {
      sides.clear();
      return best_.drafts > 0 || probing_ ? drafts : 0;
    }
    list_nodes(confidences, sides);
    nodes_.resize(best_node_count());
    sides.clear();
    for (const Node& node : nodes_) {
      if (node.side) sides.push_back(*node.side);
    }
    return static_cast<int>(nodes_.size() - sides.size());
  }

  // With the bonus token, these sizes fill a GPU's row tiles.
  int affordable_tree(int drafts) const override {
    const double limit = kMaxTreeCost * costs_.pass_seconds(drafts + 1).value_or(0);
    for (const int nodes : {63, 31}) {
      if (nodes > drafts && verify_seconds(nodes) <= limit) return nodes;
    }
    return 0;
  }

  bool prefers_tree(int drafts, double chain_kept, int nodes, double tree_kept) const override {
    const double drafting = costs_.drafting_seconds(drafts).value_or(0);
    return (1 + tree_kept) / (verify_seconds(nodes) + drafting) >
           kMinGain * (1 + chain_kept) / (verify_seconds(drafts) + drafting);
  }

  void observe(const DraftOutcome& outcome) override {
    DraftHistory& history = *level_->history;
    if (outcome.drafted > 0) {
      // Drafts after the first wrong one say nothing. Evidence from before a pause counts for less.
      const int trials = std::min(outcome.accepted + 1, outcome.drafted);
      const Acceptance round{static_cast<double>(outcome.accepted), static_cast<double>(trials)};
      level_->seen.add(round, probing_ ? kDecayOverPause : kDecayPerRound);
      history.recent.add(round, probing_ ? kDecayPerRound : kHistoryDecay);
      const bool all_right = outcome.accepted == outcome.drafted;
      if (probing_ && outcome.accepted > 0) {
        probe_again_within(cheap_interval() / (all_right ? 4 : 1));
      } else if (all_right) {
        probe_again_within(kMinProbeInterval);
      }
      for (int i = 0; i < std::min<int>(trials, std::ssize(outcome.confidences)); ++i) {
        history.by_confidence[confidence_bin(outcome.confidences[i])].add({i < outcome.accepted ? 1.0 : 0.0, 1},
                                                                          kHistoryDecay);
      }
    }
    history.this_step.add(level_->seen);
  }

 private:
  // What this request has seen at one quality level.
  struct Level {
    DraftHistory* history = nullptr;
    Acceptance seen;
    int probe_interval = kMinProbeInterval;
    int64_t probe_step = 0;  // When the next probe is due; 0 while drafting pays, and until it is chosen.
  };

  // A draft that might be verified.
  struct Node {
    double chance = 0;              // That it is kept.
    std::optional<SideDraft> side;  // If it is not of the chain.
  };

  // Fills `nodes_`, the likeliest first. No node is likelier than the one it follows, so any leading ones make a tree.
  void list_nodes(std::span<const float> confidences, std::span<const SideDraft> sides) {
    nodes_.clear();
    double all_right = 1;
    for (const float confidence : confidences) nodes_.push_back({all_right *= calibrated(confidence)});
    for (const SideDraft& side : sides) {
      const double reached = side.depth > 0 ? nodes_[side.depth - 1].chance : 1;
      nodes_.push_back({(reached - nodes_[side.depth].chance) * side.share, side});
    }
    std::ranges::stable_sort(nodes_, std::greater(), &Node::chance);
  }

  // The largest count wins a close call, which keeps the shapes of passes few.
  int best_node_count() const {
    const int most = std::min<int>(std::ssize(nodes_), block_size_ - 1);
    int best = 0;
    double best_surplus = -kUnknownSeconds;
    double tokens = 0;
    for (int count = 0; count <= most; ++count) {
      tokens += count > 0 ? nodes_[count - 1].chance : 1;
      const double surplus = (count == most ? kMinGain : 1) * tokens - best_.merit * verify_seconds(count);
      if (surplus > best_surplus) {
        best = count;
        best_surplus = surplus;
      }
    }
    return best;
  }

  // A drafter that earlier requests found useless starts idle, and is probed a little sooner than they would have,
  // or as soon as that is cheap, since a new prompt may suit it.
  // That holds only for a request that runs alone. A batch shares the cost of trying, and learns within a few steps,
  // whereas an idle start would hold all of it back when the prompts have changed.
  void enter_level(const DraftOffer& offer) {
    level_ = &levels_[offer.level];
    if (level_->history != nullptr) return;
    level_->history = &costs_.history(static_cast<int>(drafter_.kind), offer.level);
    Acceptance prior{kPriorTrials * offer.prior_acceptance, kPriorTrials};
    if (costs_.load().auto_requests == 1) {
      prior.add(level_->history->recent);
      level_->probe_interval = std::clamp(level_->history->probe_interval / 2, kMinProbeInterval, cheap_interval());
    }
    const double trials = std::min(prior.trials, kMaxInheritedTrials);
    level_->seen = {trials * prior.rate(), trials};
  }

  // A request takes the batch's rate unless its own clearly differs. Luck would otherwise scatter the block sizes, and
  // the pass would have another number of rows than was priced, and a new one at every step.
  double acceptance() const {
    const Acceptance& own = level_->seen;
    const Acceptance& all = level_->history->last_step;
    if (all.trials == 0) return own.rate();
    const double variance = all.rate() * (1 - all.rate()) / own.trials;
    return std::abs(own.rate() - all.rate()) <= kClearDeviations * std::sqrt(variance) ? all.rate() : own.rate();
  }

  // How often drafts of about this confidence have been right. Until there are some, the drafter is believed.
  double calibrated(float confidence) const {
    constexpr double kTrust = 4;  // In trials.
    Acceptance estimate{confidence > 0 ? kTrust * std::min(confidence, 1.0F) : 0, kTrust};
    estimate.add(level_->history->by_confidence[confidence_bin(confidence)]);
    return estimate.rate();
  }

  double verify_seconds(int drafts) const { return costs_.pass_seconds(drafts + 1).value_or(kUnknownSeconds); }

  double round_seconds(int drafts) const {
    switch (drafter_.cost) {
      case DraftCost::kTargetPass: return 2 * verify_seconds(drafts);
      case DraftCost::kFree: return verify_seconds(drafts);
      case DraftCost::kDraftModel: break;
    }
    return verify_seconds(drafts) + costs_.drafting_seconds(drafts).value_or(kUnknownSeconds);
  }

  // Its merit is its tokens per second. It has no drafts if plain decoding is as fast.
  DraftBudget best_block(double acceptance) const {
    DraftBudget best{0, kMinGain / verify_seconds(0)};
    double tokens = 1;
    double all_right = 1;
    for (int drafts = 1; drafts <= most_ && all_right * acceptance > kNegligibleChance; ++drafts) {
      all_right *= acceptance;
      tokens += all_right;
      if (drafts < most_ && !is_usual_block(drafts + 1)) continue;
      if (const double rate = tokens / round_seconds(drafts); rate > best.merit) best = {drafts, rate};
    }
    return best.drafts > 0 ? best : DraftBudget{};
  }

  // The shortest interval at which probes are cheap.
  int cheap_interval() const {
    const double extra_steps = round_seconds(kProbeDrafts) / verify_seconds(0) - 1;  // NaN if nothing is timed yet.
    int interval = kMaxProbeInterval;
    while (interval > kMinProbeInterval && 2 * extra_steps <= kProbeShare * interval) interval /= 2;
    return interval;
  }

  void probe_again_within(int steps) {
    level_->probe_interval = std::clamp(steps, kMinProbeInterval, level_->probe_interval);
    level_->history->probe_interval = level_->probe_interval;
    level_->probe_step = 0;
  }

  // Probes fall on multiples of a power of two, so that idle requests share the draft model's pass.
  bool probe_is_due() {
    const bool due = level_->probe_step > 0 && costs_.step() >= level_->probe_step;
    if (due) {
      level_->probe_interval = std::min(2 * level_->probe_interval, kMaxProbeInterval);
      level_->history->probe_interval = level_->probe_interval;
    }
    if (due || level_->probe_step == 0) {
      level_->probe_step = (costs_.step() / level_->probe_interval + 1) * level_->probe_interval;
    }
    return due;
  }

  DrafterTraits drafter_;
  int block_size_;
  CostModel& costs_;
  std::array<Level, DraftOffer::kQualityLevels> levels_;

  // Of the present round.
  Level* level_ = nullptr;
  int most_ = 0;  // Drafts.
  DraftBudget best_;
  bool probing_ = false;
  std::vector<Node> nodes_;
};

}  // namespace

std::unique_ptr<BlockPolicy> make_auto_policy(const DrafterTraits& drafter, int block_size, CostModel& costs) {
  return std::make_unique<AutoPolicy>(drafter, block_size, costs);
}

}  // namespace stretto
