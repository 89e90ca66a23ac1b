// Prompt lookup: the drafts are what followed the sequence's last tokens before, in this request or in an earlier
// reply.

#include <algorithm>

#include "decode/speculative/drafter.h"
#include "decode/speculative/lookup/ngram_index.h"
#include "decode/speculative/lookup/reply_store.h"

namespace stretto {
namespace {

constexpr int kMaxExpectedReply = 1 << 14;

// A reply is stored with the end of its prompt, so that a later reply can be drafted from its first token on.
constexpr int kStoredPromptTokens = 3;

class LookupDrafter final : public Drafter {
 public:
  explicit LookupDrafter(const DrafterContext& context)
      : sequence_(context.sequence),
        store_(context.shared.replies),
        index_(sequence_.size() + std::min(sequence_.remaining(), kMaxExpectedReply)) {}

  DrafterTraits traits() const override {
    return {.kind = DraftKind::kNgram,
            .block_size = 16,
            .max_block_size = kMaxDraftBlock,
            .cost = DraftCost::kFree,
            .adaptive = AdaptiveRule::kDoubling};
  }

  // The store is used only where its match is longer than the request's own.
  DraftOffer offer() override {
    const int own = find_in_sequence();
    const bool may_beat = store_ != nullptr && own < kMaxMatch;
    const int stored = may_beat ? store_->find(sequence_.tokens(), sequence_.key().salt, places_) : 0;
    from_store_ = stored > own;
    return copy_offer(sequence_.remaining() - 1, std::max(own, stored), from_store_ ? 1 : 0);
  }

  void start(int count) override {
    drafts_.clear();
    if (from_store_) {
      store_->continue_from(places_, count, drafts_);
      return;
    }
    // A copy that runs into the end of the sequence goes on repeating itself.
    for (int i = 0; i < count; ++i) drafts_.push_back(sequence_.tokens()[source_ + i % (sequence_.size() - source_)]);
  }

  std::span<const Token> drafts() const override { return drafts_; }

  void finish() override {
    if (store_ == nullptr) return;
    store_->add(sequence_.tokens().subspan(std::max(0, sequence_.prompt_size() - kStoredPromptTokens)),
                sequence_.key().salt);
  }

 private:
  // Sets `source_` by the longest match with the end of the sequence, and of those the latest. Returns its length.
  int find_in_sequence() {
    const std::span<const Token> tokens = sequence_.tokens();
    for (; indexed_ < sequence_.size(); ++indexed_) index_.add(indexed_, tokens.first(indexed_));
    places_.clear();
    index_.candidates(tokens, places_);
    std::pair<int, int> best;
    for (const int place : places_) best = std::max(best, {match_length(tokens, tokens.first(place)), place});
    source_ = best.second;
    return best.first;
  }

  const Sequence& sequence_;
  ReplyStore* store_;  // May be null.
  NgramIndex index_;
  int indexed_ = 1;  // The first position that is not in the index.

  // Of the present round.
  bool from_store_ = false;
  int source_ = 0;  // The position after the sequence's own match.
  std::vector<int> places_;
  std::vector<Token> drafts_;
};

}  // namespace

std::unique_ptr<Drafter> make_lookup_drafter(const DrafterContext& context) {
  return std::make_unique<LookupDrafter>(context);
}

}  // namespace stretto
