#include "decode/speculative/speculation.h"

#include <algorithm>

namespace stretto {

SpeculativeDecoder::SpeculativeDecoder(const DecodeContext& context, Sequence& sequence, const DrafterFactory& make)
    : Decoder(context, sequence), drafter_(make({context, sequence, sampler_, caches})) {
  if (drafter_) policy_ = make_block_policy(sequence.settings().speculation, drafter_->traits(), context.costs);
}

bool SpeculativeDecoder::uses_cost_model() const {
  return drafter_ && sequence_.settings().speculation.policy == DraftPolicy::kAuto;
}

void SpeculativeDecoder::start_round() {
  round_started_ = true;
  const int count = prefilling() || sequence_.finish_reason() ? 0 : policy_->choose(drafter_->offer());
  drafter_->start(count);
  tree_size_ = 0;
  const Settings& settings = sequence_.settings();
  if (count == 0 || settings.speculation.kind != DraftKind::kDflash) return;
  // When sampling, a chain shares the target's draws and a tree does not, so its odds cannot be compared with a tree's.
  const bool may_choose = settings.sampling.temperature == 0 && context_.target.cache_layout().state_bytes == 0;
  tree_size_ = settings.speculation.tree_size.value_or(may_choose ? policy_->affordable_tree(count) : 0);
  if (tree_size_ > 0) drafter_->want_alternatives();
}

bool SpeculativeDecoder::plan_drafts(Plan& plan) {
  if (!drafter_) return false;
  if (!round_started_) start_round();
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
  const std::span<Row> rows = plan_prefill(plan, prefill_rows);
  if (rows.empty()) return;
  if (drafter_) drafter_->capture_features(rows);
  if (std::ssize(rows) == tokens_to_prefill()) plan.score(rows.back(), sampler_.next_token(plan));
}

void SpeculativeDecoder::shape_drafts() {
  const Token bonus = sequence_.tokens().back();
  if (tree_size_ > 0 && !drafter_->alternatives().empty()) {
    const std::span<const Score> slots = drafter_->alternatives();
    const double kept = tree_.grow_best_first(bonus, slots, tree_size_);
    if (sequence_.settings().speculation.tree_size ||
        policy_->prefers_tree(static_cast<int>(slots.size()), expected_chain_length(slots), tree_size_, kept)) {
      return;
    }
  }
  tree_.make_chain(bonus, drafter_ ? drafter_->drafts() : std::span<const Token>());
}

void SpeculativeDecoder::plan_verify(Plan& plan) {
  pending_ = Pending::kVerify;
  shape_drafts();
  Segment segment = target_segment();
  segment.drafts = tree_.drafts();
  const std::span<Row> rows = plan.add_tree(segment, caches.target.length(), tree_.tokens(), tree_.parents());
  if (drafter_) drafter_->capture_features(rows);
  for (int node = 0; node < std::ssize(rows); ++node) {
    tree_.drafts_up_to(node, path_tokens_);
    plan.score(rows[node], sampler_.next_token(plan, path_tokens_));
  }

  if (sequence_.settings().draft_frames && tree_.drafts() > 0) {
    cells_.clear();
    for (const Token draft : drafter_->drafts()) cells_.push_back({draft});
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
  commit_prefill();
  if (!scores.empty()) sequence_.emit(scores.front());
}

void SpeculativeDecoder::accept(std::span<const Score> scores) {
  tree_.walk(scores, path_);
  if (drafter_) {
    const int accepted = static_cast<int>(path_.size()) - 1;
    policy_->observe(static_cast<int>(drafter_->drafts().size()), accepted);
    sequence_.counters.draft_rounds += 1;
    sequence_.counters.drafted += tree_.drafts();
    sequence_.counters.drafts_accepted += accepted;
    if (path_.back() != accepted) {  // The path left the rows whose slots are their positions.
      caches.target.gather_path(path_);
      drafter_->keep(path_);
    }
  }
  for (const int node : path_) {
    caches.target.commit(1);
    if (!sequence_.emit(scores[node])) break;
  }
}

namespace {

size_t drafter_bytes(const Settings& settings, const DecodeContext& context, int length, int chunk_rows) {
  if (settings.speculation.kind <= DraftKind::kSelf) return 0;
  const DraftModel& model = *context.draft_model;
  return model.cache_layout().bytes(length) +
         HiddenRows::bytes(std::max(std::min(length, chunk_rows), kFeatureRows), model.traits().feature_width) +
         HiddenRows::bytes(1, model.traits().state_width);
}

void report(const Outcome& outcome, Statistics& stats) {
  const Counters& counters = outcome.sequence.counters;
  const Settings& settings = outcome.sequence.settings();
  stats["method"] = kind_name(settings.speculation.kind);
  stats["draft_rounds"] = counters.draft_rounds;
  stats["draft_n"] = counters.drafted;
  stats["draft_n_accepted"] = counters.drafts_accepted;
  stats["draft_acceptance_rate"] = ratio(counters.drafts_accepted, counters.drafted);
  stats["draft_tokens_per_round"] = ratio(counters.draft_rounds + counters.drafts_accepted, counters.draft_rounds);
  stats["draft_mean_drafts"] = ratio(counters.drafted, counters.draft_rounds);
  if (settings.speculation.kind == DraftKind::kSelf)
    stats["draft_lora"] = settings.speculation.lora && outcome.target.has_draft_lora;
}

}  // namespace

constinit const Method kAutoregressive{
    .id = "autoregressive",
    .name = "plain",
    .mode = "ar",
    .make = [](const DecodeContext& context, Sequence& sequence) -> std::unique_ptr<Decoder> {
      return std::make_unique<SpeculativeDecoder>(context, sequence, make_drafter);
    },
    // A chain of drafts shrinks under load, and has too few rows to matter.
    .rows_per_pass = [](const Settings& settings,
                        const TargetTraits&) { return 1 + settings.speculation.tree_size.value_or(0); },
    .extra_bytes = drafter_bytes,
    .report = report,
    .more_names = available_kinds};

}  // namespace stretto
