// Drafting with an ordinary language model that has the target's tokens. It reads the same sequence into a cache of its
// own, and decodes ahead.

#include <algorithm>
#include <cmath>

#include "base/keyed_random.h"
#include "decode/speculative/drafter.h"

namespace stretto {
namespace {

// While nothing is drafted, tokens wait until there are this many, which then cost one pass together.
constexpr int kMaxBacklog = 64;

// The likeliest tokens of each step that are weighed against its pick.
constexpr int kAlternatives = 8;
constexpr float kMinSideShare = 0.02F;

class PlainDrafter final : public Drafter {
 public:
  explicit PlainDrafter(const DrafterContext& context)
      : context_(context),
        model_(*context.shared.draft_model),
        traits_(model_.traits()),
        recurrent_(model_.cache_layout().state_bytes > 0) {
    // It sees no images. With no cache of its own, the request shares prefixes as a plain one does.
    if (!context.sequence.key().images.empty() || context.sequence.size() >= traits_.max_context) return;
    context.caches.drafter.emplace(model_.cache_layout(), context.shared.pool);
    context.caches.drafter_layout = &model_.cache_layout();
  }

  DrafterTraits traits() const override { return traits_; }

  DraftOffer offer() override {
    if (!context_.caches.drafter) return {};
    const int room = std::max(0, traits_.max_context - context_.sequence.size());
    return context_.model_offer(
        std::min({context_.sequence.remaining() - 1, room, recurrent_ ? kMaxTentativeRows : kMaxDraftBlock}));
  }

  void start(int count) override {
    if (!context_.caches.drafter) return;
    commit_accepted_drafts();
    drafts_.clear();
    confidences_.clear();
    sides_.clear();
    count_ = count;
    stepwise_ = recurrent_;

    // The bonus token is read only with drafts to make, since its row gives the first of them.
    const int end = std::min(context_.committed() + (count > 0), traits_.max_context);
    const bool due = count > 0 || end - cache().length() >= (context_.must_catch_up() ? 1 : kMaxBacklog);
    backlog_.clear();
    for (int position = cache().length(); due && position < end; ++position) {
      const Token token = context_.sequence.tokens()[position];
      backlog_.push_back(token < traits_.vocab_size ? token : 0);  // The target's vocabulary may be padded further.
    }
  }

  void want_steps() override { stepwise_ = true; }
  void stop() override { count_ = made(); }

  void plan(Plan& plan) override {
    if (!backlog_.empty()) {
      plan_from_backlog(plan);
    } else if (made() < count_) {
      plan_step(plan);
    }
  }

  void take(std::span<const Score> scores) override {
    if (!backlog_.empty()) cache().commit(static_cast<int>(backlog_.size()));
    backlog_.clear();
    for (const Score& score : scores) {
      if (score.token == kNoToken || score.token >= context_.shared.target.traits().vocab_size) {
        stop();
        break;
      }
      weigh(score);
      drafts_.push_back(score.token);
    }
  }

  std::span<const Token> drafts() const override { return drafts_; }
  std::span<const float> confidences() const override { return confidences_; }
  std::span<const SideDraft> side_drafts() const override { return sides_; }

 private:
  SequenceCache& cache() const { return *context_.caches.drafter; }
  int made() const { return static_cast<int>(drafts_.size()); }

  // The cache ends with the last round's bonus token, and its scratch slots hold all of that round's drafts but the
  // last. The sequence's own last token stays uncommitted, so that there is a row to draft from.
  void commit_accepted_drafts() {
    for (int i = 0; i < made() - 1 && cache().length() < context_.committed(); ++i) {
      if (drafts_[i] != context_.sequence.tokens()[cache().length()]) break;
      cache().commit(1);
    }
  }

  ScoreRequest request(int index) const {
    ScoreRequest request =
        context_.sampler.draft(context_.sequence.size() + index, context_.noise_weight(traits_.noise_weight));
    request.alternatives = kAlternatives;
    return request;
  }

  Token score(Plan& plan, Row& row, int index) const { return picked_token(plan.score(row, request(index))); }

  // Notes the confidence and the side drafts of the next draft. The target will pick the largest of its own logits plus
  // the same random draws, so the softmax of the drafter's logits plus those draws serves as the odds of its pick.
  void weigh(const Score& score) {
    const ScoreRequest asked = request(made());
    const auto weight_of = [&](Token token, float logprob) {
      return std::exp(logprob + double{asked.temperature} * asked.noise_weight * gumbel(asked.key, token));
    };
    const size_t first_side = sides_.size();
    double others = 0;
    double unlisted = 1 - std::exp(score.logprob);
    for (const auto& [token, logprob] : std::span(score.alternatives).first(kAlternatives)) {
      if (token == score.token || token == kNoToken || token >= context_.shared.target.traits().vocab_size) continue;
      sides_.push_back({made(), token, static_cast<float>(weight_of(token, logprob))});
      others += sides_.back().share;
      unlisted -= std::exp(logprob);
    }
    others += std::max(unlisted, 0.0);
    const double own = weight_of(score.token, score.logprob);
    confidences_.push_back(static_cast<float>(own / (own + others)));
    for (SideDraft& side : std::span(sides_).subspan(first_side)) side.share /= static_cast<float>(others);
    std::erase_if(sides_, [](const SideDraft& side) { return !(side.share >= kMinSideShare); });
  }

  // Unless it goes step by step, the whole chain is one plan, in which each pass takes the last one's pick on the
  // device.
  void plan_from_backlog(Plan& plan) const {
    Row& last = plan.add_causal({&model_, &cache()}, cache().length(), backlog_).back();
    if (count_ == 0) return;
    Token token = score(plan, last, 0);
    for (int i = 1; i < count_ && !stepwise_; ++i) {
      const Segment segment{.model = &model_, .cache = &cache(), .pass_index = i};
      token = score(plan, plan.add_causal(segment, context_.sequence.size() + i - 1, {&token, 1})[0], i);
    }
  }

  // A recurrent state stays at the last committed row and logs only its latest pass, so it runs all drafts again.
  void plan_step(Plan& plan) const {
    const int rows = recurrent_ ? made() : 1;
    const Segment segment{.model = &model_, .cache = &cache(), .drafts = rows};
    const int position = context_.sequence.size() + made() - rows;
    score(plan, plan.add_causal(segment, position, std::span(drafts_).last(rows)).back(), made());
  }

  DrafterContext context_;
  DraftModel& model_;
  DrafterTraits traits_;
  bool recurrent_;

  // Of the present round.
  int count_ = 0;
  bool stepwise_ = false;
  std::vector<Token> backlog_;  // The tokens that the next plan reads into the cache.
  std::vector<Token> drafts_;
  std::vector<float> confidences_;
  std::vector<SideDraft> sides_;
};

}  // namespace

std::unique_ptr<Drafter> make_plain_drafter(const DrafterContext& context) {
  return std::make_unique<PlainDrafter>(context);
}

size_t plain_drafter_bytes(const DecodeContext& context, int length, int chunk_rows) {
  return context.draft_model->cache_layout().peak_bytes(length, std::max(chunk_rows, kMaxBacklog + kMaxDraftBlock));
}

}  // namespace stretto
