// Drafting with a model that reads the target's features, which are its hidden states at some layers.

#include <algorithm>

#include "decode/speculative/drafter.h"

namespace stretto {
namespace {

// While nothing is drafted, features wait until there are this many rows, which then cost one pass together.
constexpr int kMaxFeatureBacklog = 64;

// The rows of features that a request holds after its prefill: a backlog that is not yet due, and one verify pass.
constexpr int kFeatureRows = kMaxFeatureBacklog - 1 + std::max(kMaxDraftBlock, kMaxTreeNodes + 1);

// Keeps the features of the target's rows, and collects the drafts.
class FeatureDrafter : public Drafter {
 public:
  DrafterTraits traits() const override { return traits_; }

  // The features of rows that are then rejected are overwritten by the next pass's.
  void capture_features(std::span<Row> rows) override {
    if (backlog() == 0) {
      first_feature_ = context_.committed();
      const int capacity = std::max(static_cast<int>(rows.size()), kFeatureRows);
      if (features_.count() != capacity) {
        features_ = {};
        features_ = HiddenRows(context_.shared.pool, capacity, traits_.feature_width);
      }
    }
    for (Row& row : rows) (traits_.takes_final_hidden ? row.hidden : row.features) = feature(row.slot);
  }

  DraftOffer offer() override { return context_.model_offer(context_.sequence.remaining()); }

  void start(int count) override {
    count_ = count;
    drafts_.clear();
    due_ = count > 0 || !kept_.empty() || backlog() >= (context_.must_catch_up() ? 1 : kMaxFeatureBacklog);
  }

  void plan(Plan& plan) final {
    if (!due_) return;
    if (traits_.state_width > 0 && state_.count() == 0)
      state_ = HiddenRows(context_.shared.pool, 1, traits_.state_width);
    plan_rows(plan);
  }

  // Only the cache entries made from the target's features are committed. Those of drafts are not, even if accepted.
  void take(std::span<const Score> scores) override {
    if (!due_) return;
    for (const Score& score : scores) {
      if (score.token == kNoToken) break;  // The drafter's logits are not numbers, which costs only its drafts.
      drafts_.push_back(score.token);
    }
    if (context_.caches.drafter) cache().commit(backlog());
    kept_.clear();
    due_ = false;
  }

  std::span<const Token> drafts() const override { return drafts_; }
  void keep(std::span<const int> rows) override { kept_.assign(rows.begin(), rows.end()); }

 protected:
  FeatureDrafter(const DrafterContext& context, bool own_cache)
      : context_(context), model_(*context.shared.draft_model), traits_(model_.traits()) {
    if (!own_cache) return;
    context.caches.drafter.emplace(model_.cache_layout(), context.shared.pool);
    context.caches.drafter_layout = &model_.cache_layout();
  }

  // Plans the backlog and `count_` drafts.
  virtual void plan_rows(Plan& plan) = 0;

  SequenceCache& cache() const { return *context_.caches.drafter; }

  // The committed positions whose features are not in the drafter's own cache yet.
  int backlog() const { return context_.caches.drafter ? context_.committed() - cache().length() : 0; }

  float* feature(int position) const {
    const int index = position - first_feature_;
    return features_.row(kept_.empty() ? index : kept_[index]);
  }

  // Entry i of the drafter's cache pairs the features of position i with the token after it.
  std::span<Row> plan_backlog(Plan& plan) const {
    const int begin = cache().length();
    const std::span<Row> rows = plan.add_causal({&model_, &cache(), Variant::kContext}, begin,
                                                context_.sequence.tokens().subspan(begin + 1, backlog()));
    for (Row& row : rows) row.input = feature(row.position);
    return rows;
  }

  ScoreRequest draft_request(int index) const {
    return context_.sampler.draft(context_.committed() + 1 + index, context_.noise_weight(traits_.noise_weight));
  }

  // Asks `row` for draft `index` and the next state. Returns the handle by which a later pass takes that draft as
  // input.
  Token score_step(Plan& plan, Row& row, int index) const {
    row.hidden = state_.row(0);
    return picked_token(plan.score(row, draft_request(index)));
  }

  DrafterContext context_;
  DraftModel& model_;
  DrafterTraits traits_;
  HiddenRows state_;  // What one step hands to the next.
  int count_ = 0;

 private:
  HiddenRows features_;  // Of the positions from `first_feature_` on.
  int first_feature_ = 0;
  std::vector<int> kept_;  // After a tree, where those positions are among the rows, until the next plan reads them.
  bool due_ = false;
  std::vector<Token> drafts_;
};

// One pass over the bonus token and a block of masks gives all drafts.
class BlockDrafter final : public FeatureDrafter {
 public:
  explicit BlockDrafter(const DrafterContext& context) : FeatureDrafter(context, /*own_cache=*/true) {}

  void start(int count) override {
    FeatureDrafter::start(count);
    confidences_.clear();
    alternatives_.clear();
    wants_alternatives_ = false;
  }

  void take(std::span<const Score> scores) override {
    FeatureDrafter::take(scores);
    for (const Score& score : scores.first(std::min(scores.size(), drafts().size()))) {
      if (traits_.confidence_head) confidences_.push_back(score.probability);
      if (wants_alternatives_) alternatives_.push_back(score);
    }
  }

  std::span<const float> confidences() const override { return confidences_; }
  void want_alternatives() override { wants_alternatives_ = true; }
  std::span<const Score> alternatives() const override { return alternatives_; }

 private:
  void plan_rows(Plan& plan) override {
    plan_backlog(plan);
    if (count_ == 0) return;
    const int first = traits_.predicts_next ? 0 : 1;
    block_.assign(first + count_, traits_.mask_token);
    block_.front() = context_.sequence.tokens().back();
    const std::span<Row> rows = plan.add_block({&model_, &cache()}, context_.committed(), block_);
    for (int i = 0; i < count_; ++i) {
      ScoreRequest request = draft_request(i);
      if (wants_alternatives_) request.alternatives = kMaxAlternatives;
      plan.score(rows[first + i], request);
    }
  }

  std::vector<Token> block_;
  std::vector<float> confidences_;
  bool wants_alternatives_ = false;
  std::vector<Score> alternatives_;
};

// The last row of the backlog gives the first draft, and each further draft takes a pass of one row.
class ChainDrafter final : public FeatureDrafter {
 public:
  explicit ChainDrafter(const DrafterContext& context) : FeatureDrafter(context, /*own_cache=*/true) {}

 private:
  void plan_rows(Plan& plan) override {
    Row& last = plan_backlog(plan).back();
    if (count_ == 0) return;
    Token token = score_step(plan, last, 0);
    for (int i = 1; i < count_; ++i) {
      const Segment segment{.model = &model_, .cache = &cache(), .pass_index = i};
      Row& row = plan.add_causal(segment, context_.committed() + i - 1, {&token, 1})[0];
      row.input = state_.row(0);
      token = score_step(plan, row, i);
    }
  }
};

// Every step stands at the target's last committed position, attends over the target's KV, and writes none.
class SharedKvDrafter final : public FeatureDrafter {
 public:
  explicit SharedKvDrafter(const DrafterContext& context) : FeatureDrafter(context, /*own_cache=*/false) {}

 private:
  void plan_rows(Plan& plan) override {
    Token token = context_.sequence.tokens().back();
    for (int i = 0; i < count_; ++i) {
      const Segment segment{.model = &model_, .cache = &context_.caches.target, .pass_index = i};
      Row& row = plan.add_causal(segment, context_.committed() - 1, {&token, 1})[0];
      row.slot = -1;
      row.input = i == 0 ? feature(row.position) : state_.row(0);
      token = score_step(plan, row, i);
    }
  }
};

}  // namespace

std::unique_ptr<Drafter> make_block_drafter(const DrafterContext& context) {
  return std::make_unique<BlockDrafter>(context);
}

std::unique_ptr<Drafter> make_chain_drafter(const DrafterContext& context) {
  return std::make_unique<ChainDrafter>(context);
}

std::unique_ptr<Drafter> make_shared_kv_drafter(const DrafterContext& context) {
  return std::make_unique<SharedKvDrafter>(context);
}

size_t feature_drafter_bytes(const DecodeContext& context, int length, int chunk_rows) {
  const DraftModel& model = *context.draft_model;
  const int rows = std::max(std::min(length, chunk_rows), kFeatureRows);
  return model.cache_layout().peak_bytes(length, rows) + HiddenRows::bytes(rows, model.traits().feature_width) +
         HiddenRows::bytes(1, model.traits().state_width);
}

}  // namespace stretto
