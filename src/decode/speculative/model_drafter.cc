// Drafting with a model that reads the target's features: DFlash, EAGLE-3 and both forms of MTP.

#include <algorithm>

#include "decode/speculative/drafter.h"

namespace stretto {
namespace {

// While nothing is drafted, features wait until there are this many rows, so an idle drafter costs almost nothing.
constexpr int kMaxBacklog = kFeatureRows - kMaxDraftBlock;
static_assert(kFeatureRows > kMaxTreeNodes);

// By measured acceptance (docs/methods.md): only a target's own head is close enough to it to share all of its draws.
float default_noise_weight(const DrafterTraits& traits) {
  return traits.kind == DraftKind::kMtp && traits.style == DraftStyle::kChain ? 1 : 0.5F;
}

class ModelDrafter final : public Drafter {
 public:
  explicit ModelDrafter(const DrafterContext& context)
      : context_(context), model_(*context.shared.draft_model), traits_(model_.traits()) {
    if (traits_.style == DraftStyle::kSharedKv) return;
    context.caches.drafter.emplace(model_.cache_layout(), context.shared.pool);
    context.caches.drafter_layout = &model_.cache_layout();
  }

  DrafterTraits traits() const override { return traits_; }

  // Rows that are then rejected are overwritten by the next pass's.
  void capture_features(std::span<Row> rows) override {
    if (traits_.style == DraftStyle::kSharedKv || backlog() == 0) {
      first_feature_ = committed();
      const int capacity = std::max(static_cast<int>(rows.size()), kFeatureRows);
      if (features_.count() != capacity) {
        features_ = {};
        features_ = HiddenRows(context_.shared.pool, capacity, traits_.feature_width);
      }
    }
    for (Row& row : rows) (traits_.takes_final_hidden ? row.hidden : row.features) = feature(row.slot);
  }

  DraftOffer offer() override { return {context_.sequence.remaining()}; }

  void start(int count) override {
    count_ = count;
    drafts_.clear();
    alternatives_.clear();
    wants_alternatives_ = false;
    // In a prefill the features are many, and at the end the prefix cache wants them.
    const bool eager = committed() + 1 < context_.sequence.size() || context_.sequence.finish_reason();
    due_ = count > 0 || !kept_.empty() ||
           (traits_.style != DraftStyle::kSharedKv && backlog() >= (eager ? 1 : kMaxBacklog));
  }

  void plan(Plan& plan) override {
    if (!due_) return;
    if (traits_.state_width > 0 && state_.count() == 0)
      state_ = HiddenRows(context_.shared.pool, 1, traits_.state_width);
    switch (traits_.style) {
      case DraftStyle::kBlock: plan_block(plan); break;
      case DraftStyle::kChain: plan_chain(plan); break;
      case DraftStyle::kSharedKv: plan_over_shared_kv(plan); break;
    }
  }

  // Only the entries made from the target's features are committed; those of drafts are scratch, accepted or not.
  void take(std::span<const Score> scores) override {
    // A drafter whose logits are not numbers costs only its drafts.
    scores = scores.first(std::ranges::find(scores, kNoToken, &Score::token) - scores.begin());
    for (const Score& score : scores) drafts_.push_back(score.token);
    if (traits_.style != DraftStyle::kSharedKv) cache().commit(backlog());
    if (wants_alternatives_) alternatives_.assign(scores.begin(), scores.end());
    kept_.clear();
    due_ = false;
  }

  std::span<const Token> drafts() const override { return drafts_; }

  void want_alternatives() override { wants_alternatives_ = traits_.style == DraftStyle::kBlock; }
  std::span<const Score> alternatives() const override { return alternatives_; }
  void keep(std::span<const int> rows) override { kept_.assign(rows.begin(), rows.end()); }

 private:
  SequenceCache& cache() const { return *context_.caches.drafter; }
  int committed() const { return context_.caches.target.length(); }
  int backlog() const { return committed() - cache().length(); }

  float* feature(int position) const {
    const int index = position - first_feature_;
    return features_.row(kept_.empty() ? index : kept_[index]);
  }

  // Asks for draft `index`, and returns the handle by which a later pass takes it as input.
  Token score(Plan& plan, Row& row, int index) const {
    const float weight = context_.noise_weight(default_noise_weight(traits_));
    if (traits_.state_width > 0) row.hidden = state_.row(0);
    ScoreRequest request = context_.sampler.draft(committed() + 1 + index, weight);
    if (wants_alternatives_) request.alternatives = kMaxAlternatives;
    return picked_token(plan.score(row, request));
  }

  // Entry i of the drafter's cache pairs the features of position i with the token after it.
  std::span<Row> plan_context(Plan& plan) const {
    const int begin = cache().length();
    const std::span<Row> rows = plan.add_causal({&model_, &cache(), Variant::kContext}, begin,
                                                context_.sequence.tokens().subspan(begin + 1, backlog()));
    for (Row& row : rows) row.input = feature(row.position);
    return rows;
  }

  void plan_block(Plan& plan) {
    plan_context(plan);
    if (count_ == 0) return;
    const int first = traits_.predicts_next ? 0 : 1;
    block_.assign(first + count_, traits_.mask_token);
    block_.front() = context_.sequence.tokens().back();
    const std::span<Row> rows = plan.add_block({&model_, &cache()}, committed(), block_);
    for (int i = 0; i < count_; ++i) score(plan, rows[first + i], i);
  }

  void plan_chain(Plan& plan) const {
    Row& last = plan_context(plan).back();
    if (count_ == 0) return;
    Token token = score(plan, last, 0);
    for (int i = 1; i < count_; ++i) {
      Row& row =
          plan.add_causal({.model = &model_, .cache = &cache(), .pass_index = i}, committed() + i - 1, {&token, 1})[0];
      row.input = state_.row(0);
      token = score(plan, row, i);
    }
  }

  // Every step stands at the target's last committed position, and writes nothing.
  void plan_over_shared_kv(Plan& plan) const {
    Token token = context_.sequence.tokens().back();
    for (int i = 0; i < count_; ++i) {
      const Segment segment{.model = &model_, .cache = &context_.caches.target, .pass_index = i};
      Row& row = plan.add_causal(segment, committed() - 1, {&token, 1})[0];
      row.slot = -1;
      row.input = i == 0 ? feature(row.position) : state_.row(0);
      token = score(plan, row, i);
    }
  }

  DrafterContext context_;
  DraftModel& model_;
  DrafterTraits traits_;
  HiddenRows features_;  // Of the positions from `first_feature_` on.
  int first_feature_ = 0;
  std::vector<int> kept_;  // After a tree, where those positions are among the rows, until the next plan reads them.
  HiddenRows state_;       // What one step hands to the next.
  int count_ = 0;
  bool due_ = false;
  std::vector<Token> block_;
  std::vector<Token> drafts_;
  bool wants_alternatives_ = false;
  std::vector<Score> alternatives_;
};

}  // namespace

std::unique_ptr<Drafter> make_model_drafter(const DrafterContext& context) {
  return std::make_unique<ModelDrafter>(context);
}

}  // namespace stretto
