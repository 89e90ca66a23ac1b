#include <algorithm>
#include <array>

#include "decode/speculative/drafter.h"

namespace stretto {
namespace {

// A match this long is as good as any, which also bounds the search at this many comparisons per position.
constexpr int kLongEnough = 16;

struct MatchLevel {
  int min_length;
  double prior_acceptance;
};
constexpr std::array<MatchLevel, DraftOffer::kQualityLevels> kMatchLevels = {{{1, 0.2}, {2, 0.45}, {3, 0.7}, {6, 0.9}}};

class NgramDrafter final : public Drafter {
 public:
  explicit NgramDrafter(const Sequence& sequence) : sequence_(sequence) {}

  DrafterTraits traits() const override {
    return {.kind = DraftKind::kNgram, .block_size = 16, .max_block_size = kMaxDraftBlock};
  }

  // Finds the longest match with the end of the sequence, and of those the latest.
  DraftOffer offer() override {
    const std::span<const Token> tokens = sequence_.tokens();
    const int size = sequence_.size();
    int longest = 0;
    for (int end = size - 1; end > longest && longest < kLongEnough; --end) {
      int length = 0;
      while (length < std::min(end, kLongEnough) && tokens[end - 1 - length] == tokens[size - 1 - length]) ++length;
      if (length > longest) {
        longest = length;
        source_ = end;
      }
    }
    if (longest == 0) return {};
    int level = DraftOffer::kQualityLevels - 1;
    while (kMatchLevels[level].min_length > longest) --level;
    return {sequence_.remaining() - 1, level, kMatchLevels[level].prior_acceptance};
  }

  // A copy that runs into the end of the sequence goes on repeating itself.
  void start(int count) override {
    drafts_.clear();
    for (int i = 0; i < count; ++i) drafts_.push_back(sequence_.tokens()[source_ + i % (sequence_.size() - source_)]);
  }

  std::span<const Token> drafts() const override { return drafts_; }

 private:
  const Sequence& sequence_;
  int source_ = 0;  // The position after the match.
  std::vector<Token> drafts_;
};

}  // namespace

std::unique_ptr<Drafter> make_ngram_drafter(const DrafterContext& context) {
  return std::make_unique<NgramDrafter>(context.sequence);
}

}  // namespace stretto
