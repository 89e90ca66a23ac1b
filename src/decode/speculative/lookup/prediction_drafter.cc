// Drafting from a request's `prediction`, such as the file that the model was asked to edit. The reply is expected to
// follow it, apart from insertions, deletions and replacements.

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "decode/speculative/drafter.h"
#include "decode/speculative/lookup/ngram_index.h"

namespace stretto {
namespace {

// After an edit, the reply most likely resumes near where it left the prediction. Every place in this range is tried,
// since the index lists only some of the places of a common n-gram. Further ones come from the index.
constexpr int kNearBefore = 32;
constexpr int kNearAfter = 512;

// A match of this length moves the cursor, wherever it is. A shorter one is only drafted from.
constexpr int kConvincingMatch = 8;

class PredictionDrafter final : public Drafter {
 public:
  explicit PredictionDrafter(const Sequence& sequence)
      : sequence_(sequence), prediction_(*sequence.settings().speculation.prediction), index_(size()) {
    for (int place = 1; place < size(); ++place) index_.add(place, prediction_.first(place));
  }

  // Its acceptance is tracked under kNone, since it is no `draft_kind` and must not share lookup's record.
  DrafterTraits traits() const override {
    return {.kind = DraftKind::kNone,
            .block_size = 16,
            .max_block_size = kMaxDraftBlock,
            .cost = DraftCost::kFree,
            .adaptive = AdaptiveRule::kDoubling};
  }

  DraftOffer offer() override {
    const std::span<const Token> reply = sequence_.tokens().subspan(sequence_.prompt_size());
    for (; followed_ < std::ssize(reply); ++followed_) {
      on_track_ = on_track_ && cursor_ < size() && prediction_[cursor_] == reply[followed_];
      if (on_track_) ++cursor_;
    }
    source_ = cursor_;
    const int match = on_track_ ? kMaxMatch : search(reply);
    const int drafts = std::min(sequence_.remaining() - 1, size() - source_);
    return copy_offer(drafts, match, std::abs(source_ - cursor_) <= kNearBefore ? 0 : 1);
  }

  void start(int count) override { drafts_ = prediction_.subspan(source_, count); }
  std::span<const Token> drafts() const override { return drafts_; }

 private:
  int size() const { return static_cast<int>(prediction_.size()); }

  // Sets `source_` to the likeliest place to resume, and returns the length of its match with the end of the reply.
  int search(std::span<const Token> reply) {
    places_.clear();
    index_.candidates(reply, places_);
    for (int place = std::max(1, cursor_ - kNearBefore); place < std::min(size(), cursor_ + kNearAfter); ++place) {
      if (prediction_[place - 1] == reply.back()) places_.push_back(place);
    }

    // A place 8 times as far from the cursor needs one more matching token, and a step back counts as 8 forward.
    int best_match = 0;
    double best_score = -INFINITY;
    for (const int place : places_) {
      const int match = match_length(reply, prediction_.first(place));
      const double distance = place > cursor_ ? place - cursor_ : 8.0 * (cursor_ - place + 1);
      if (const double score = match - std::log2(distance) / 3; match > 0 && score > best_score) {
        best_score = score;
        best_match = match;
        source_ = place;
      }
    }
    if (best_match >= kConvincingMatch) {
      cursor_ = source_;
      on_track_ = true;
    }
    return best_match;
  }

  const Sequence& sequence_;
  std::span<const Token> prediction_;
  NgramIndex index_;
  int followed_ = 0;      // The tokens of the reply that the cursor has been moved for.
  int cursor_ = 0;        // The place in the prediction up to which the reply last followed it.
  bool on_track_ = true;  // Whether the reply ends there.
  int source_ = 0;        // Where this round's drafts begin.
  std::vector<int> places_;
  std::span<const Token> drafts_;
};

}  // namespace

std::unique_ptr<Drafter> make_prediction_drafter(const DrafterContext& context) {
  return std::make_unique<PredictionDrafter>(context.sequence);
}

}  // namespace stretto
