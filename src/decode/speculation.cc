#include "decode/speculation.h"

namespace stretto {

SpeculativeDecoder::SpeculativeDecoder(const DecodeContext& context, Sequence& sequence, const DrafterFactory& make)
    : Decoder(context, sequence), drafter_(make({context, sequence, sampler_, caches})) {
  if (drafter_) policy_ = make_block_policy(sequence.settings().speculation, drafter_->traits(), context.costs);
}

bool SpeculativeDecoder::follows_costs() const {
  return drafter_ && sequence_.settings().speculation.policy == DraftPolicy::kAuto;
}

bool SpeculativeDecoder::plan_drafts(Plan& plan) {
  if (!drafter_) return false;
  if (!round_started_) drafter_->start(prefilling() ? 0 : policy_->choose(drafter_->outlook()));
  round_started_ = true;
  drafter_->plan(plan);
  pending_ = Pending::kDrafts;
  return !plan.empty();
}

void SpeculativeDecoder::plan_drafter(Plan& plan) {
  // The self-draft runs on the target, and so shares its pass with the other requests' rows.
  if (sequence_.settings().speculation.kind != DraftKind::kSelf) plan_drafts(plan);
}

void SpeculativeDecoder::plan(Plan& plan, int prefill_rows) {
  if (plan_drafts(plan)) return;
  if (!prefilling()) {
    plan_verify(plan);
    return;
  }
  pending_ = Pending::kPrefill;
  const std::span<Row> rows = plan_reading(plan, prefill_rows);
  if (rows.empty()) return;
  if (drafter_) drafter_->watch(rows);
  if (std::ssize(rows) == unread()) plan.score(rows.back(), sampler_.next_token(plan));
}

void SpeculativeDecoder::plan_verify(Plan& plan) {
  pending_ = Pending::kVerify;
  const std::span<const Token> drafts = drafter_ ? drafter_->drafts() : std::span<const Token>();
  block_.assign(1, sequence_.tokens().back());
  block_.insert(block_.end(), drafts.begin(), drafts.end());

  Segment segment = target_segment();
  segment.drafts = static_cast<int>(drafts.size());
  const std::span<Row> rows = plan.add_causal(segment, caches.target.length(), block_);
  if (drafter_) drafter_->watch(rows);
  for (size_t i = 0; i < rows.size(); ++i) plan.score(rows[i], sampler_.next_token(plan, drafts.first(i)));

  if (sequence_.settings().draft_frames && !drafts.empty()) {
    cells_.clear();
    for (const Token draft : drafts) cells_.push_back({draft});
    sequence_.show(cells_, 0, 0);
  }
}

void SpeculativeDecoder::take(std::span<const Score> scores) {
  if (pending_ == Pending::kDrafts) {
    drafter_->take(scores);
    return;
  }
  round_started_ = false;
  if (pending_ == Pending::kVerify) {
    accept(scores);
    return;
  }
  finish_reading();
  if (!scores.empty()) sequence_.emit(scores.front());
}

void SpeculativeDecoder::accept(std::span<const Score> scores) {
  const int drafted = static_cast<int>(block_.size()) - 1;
  int accepted = 0;
  while (accepted < drafted && block_[accepted + 1] == scores[accepted].token) ++accepted;
  if (drafter_) {
    policy_->observe(drafted, accepted);
    sequence_.counters.draft_rounds += 1;
    sequence_.counters.drafted += drafted;
    sequence_.counters.drafts_accepted += accepted;
  }
  for (const Score& score : scores.first(accepted + 1)) {
    caches.target.commit(1);
    if (!sequence_.emit(score)) break;
  }
}

}  // namespace stretto
