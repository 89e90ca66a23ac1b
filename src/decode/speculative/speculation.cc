#include "decode/speculative/speculation.h"

#include <algorithm>

#include "base/format.h"
#include "base/log.h"

namespace stretto {

SpeculativeDecoder::SpeculativeDecoder(const DecodeContext& context, Sequence& sequence, const DrafterFactory& make)
    : Decoder(context, sequence) {
  const SpeculationSettings& settings = sequence.settings().speculation;
  const DrafterContext drafting{context, sequence, sampler_, caches};
  add_source(make(drafting), nullptr);
  if (settings.prediction) {
    add_source(make_prediction_drafter(drafting), &sequence.counters.from_prediction);
    sources_.back().preference = 1.1;  // Lookup often finds the same text in the prompt, and should not get the credit.
  }
  if (settings.with_lookup) add_source(make_lookup_drafter(drafting), &sequence.counters.from_lookup);
}

void SpeculativeDecoder::add_source(std::unique_ptr<Drafter> drafter, DraftTally* tally) {
  if (!drafter) return;
  const DrafterTraits traits = drafter->traits();
  sources_.push_back(
      {std::move(drafter), traits, make_block_policy(sequence_.settings().speculation, traits, context_.costs), tally});
}

bool SpeculativeDecoder::uses_cost_model() const {
  return !sources_.empty() && sequence_.settings().speculation.policy == DraftPolicy::kAuto;
}

void SpeculativeDecoder::choose_source() {
  const int most = target_is_recurrent() ? kMaxTentativeRows - 1 : kMaxDraftBlock - 1;
  for (Source& source : sources_) {
    DraftOffer offer = source.drafter->offer();
    offer.drafts = std::min(offer.drafts, most);
    source.budget = source.policy->choose(offer);
    source.budget.merit *= source.preference;
    if (source.budget.merit > chosen_->budget.merit) chosen_ = &source;
  }
}

// A free source drafts even if it is not chosen, since the target's picks show how it would have done.
void SpeculativeDecoder::start_round() {
  round_started_ = true;
  chosen_ = &sources_.front();
  for (Source& source : sources_) source.budget = {};
  if (!prefilling() && !sequence_.finish_reason()) choose_source();
  for (Source& source : sources_) {
    if (&source != chosen_ && source.traits.cost != DraftCost::kFree) source.budget = {};
    source.drafter->start(source.budget.drafts);
  }
  if (chosen_->budget.stepwise) chosen_->drafter->want_steps();

  tree_size_ = 0;
  if (chosen_->budget.drafts == 0 || !chosen_->traits.gives_trees) return;
  // When sampling, a chain shares the target's draws and a tree does not, so its odds cannot be compared with a tree's.
  const Settings& settings = sequence_.settings();
  const bool may_choose = settings.sampling.temperature == 0 && !target_is_recurrent();
  tree_size_ = settings.speculation.tree_size.value_or(
      may_choose ? chosen_->policy->affordable_tree(chosen_->budget.drafts) : 0);
  if (tree_size_ > 0) chosen_->drafter->want_alternatives();
}

bool SpeculativeDecoder::plan_drafts(Plan& plan) {
  constexpr size_t kUsualBacklog = 8;
  if (sources_.empty()) return false;
  if (!round_started_) start_round();
  sources_.front().drafter->plan(plan);
  pending_ = Pending::kDrafts;
  if (!first_drafted_last_ && plan.rows().size() > plan.requests().size() + kUsualBacklog) {
    context_.costs.ignore_drafting_time();
  }
  return !plan.empty();
}

// A drafter that runs on the target waits for `plan`, where it shares a pass with the other requests' rows.
void SpeculativeDecoder::plan_drafter(Plan& plan) {
  if (!sources_.empty() && sources_.front().traits.cost != DraftCost::kTargetPass) plan_drafts(plan);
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
  if (!sources_.empty()) sources_.front().drafter->capture_features(rows);
  if (std::ssize(rows) == tokens_to_prefill()) plan.score(rows.back(), sampler_.next_token(plan));
}

void SpeculativeDecoder::shape_drafts() {
  const Token bonus = sequence_.tokens().back();
  if (chosen_ == nullptr) {
    tree_.make_chain(bonus, {});
    return;
  }
  const Drafter& drafter = *chosen_->drafter;
  BlockPolicy& policy = *chosen_->policy;
  chain_ = drafter.drafts();
  if (const std::span<const Score> slots = drafter.alternatives(); tree_size_ > 0 && !slots.empty()) {
    const double kept = tree_.grow_best_first(bonus, slots, tree_size_);
    if (sequence_.settings().speculation.tree_size ||
        policy.prefers_tree(static_cast<int>(slots.size()), expected_chain_length(slots), tree_size_, kept)) {
      return;
    }
  }
  // Side drafts fill rows that would cost nothing, which a request has only if it runs alone.
  sides_.clear();
  if (chosen_->budget.stepwise && !target_is_recurrent() && sequence_.settings().speculation.tree_size != 0) {
    sides_.assign(drafter.side_drafts().begin(), drafter.side_drafts().end());
  }
  chain_ = chain_.first(policy.worth_verifying(static_cast<int>(chain_.size()), drafter.confidences(), sides_));
  tree_.make_chain(bonus, chain_);
  for (const SideDraft& side : sides_) tree_.add_leaf(side.depth, side.token);
}

void SpeculativeDecoder::plan_verify(Plan& plan) {
  pending_ = Pending::kVerify;
  shape_drafts();
  Segment segment = target_segment();
  segment.drafts = tree_.drafts();
  const std::span<Row> rows = plan.add_tree(segment, caches.target.length(), tree_.tokens(), tree_.parents());
  if (!sources_.empty()) sources_.front().drafter->capture_features(rows);
  for (int node = 0; node < std::ssize(rows); ++node) {
    tree_.drafts_up_to(node, path_tokens_);
    plan.score(rows[node], sampler_.next_token(plan, path_tokens_));
  }

  if (sequence_.settings().draft_frames && tree_.drafts() > 0) {
    cells_.clear();
    for (const Token draft : chain_) cells_.push_back({draft});
    sequence_.show(cells_, 0, 0);
  }
}

void SpeculativeDecoder::take(std::span<const Score> scores) {
  if (pending_ == Pending::kDrafts) {
    take_drafts(scores);
    return;
  }
  round_started_ = false;
  if (pending_ == Pending::kVerify) {
    accept(scores);
  } else {
    commit_prefill();
    if (!scores.empty()) sequence_.emit(scores.front());
  }
  if (!sequence_.finish_reason()) return;
  for (const Source& source : sources_) source.drafter->finish();
}

void SpeculativeDecoder::take_drafts(std::span<const Score> scores) {
  const Source& source = sources_.front();
  source.drafter->take(scores);
  if (source.budget.stepwise && !source.policy->wants_more(source.drafter->confidences())) source.drafter->stop();
}

void SpeculativeDecoder::accept(std::span<const Score> scores) {
  tree_.walk(scores, path_);
  if (chosen_ != nullptr) {
    const int accepted = static_cast<int>(path_.size()) - 1;
    for (const Source& source : sources_) observe(source, scores);
    first_drafted_last_ = !sources_.front().drafter->drafts().empty();
    sequence_.counters.draft_rounds += 1;
    sequence_.counters.drafted += tree_.drafts();
    sequence_.counters.drafts_accepted += accepted;
    if (DraftTally* tally = chosen_->tally) *tally = {tally->drafted + tree_.drafts(), tally->accepted + accepted};
    if (path_.back() != accepted) {  // The path left the rows whose slots are their positions.
      caches.target.gather_path(path_);
      chosen_->drafter->keep(path_);
    }
  }
  for (const int node : path_) {
    caches.target.commit(1);
    if (!sequence_.emit(scores[node])) break;
  }
}

// Compares a source's drafts with the round's tokens, whether or not they were verified.
void SpeculativeDecoder::observe(const Source& source, std::span<const Score> scores) {
  const std::span<const Token> drafts = source.drafter->drafts();
  const auto pick = [&](int node) { return scores[node].token; };
  const int tokens = static_cast<int>(path_.size());
  int right = static_cast<int>(std::ranges::mismatch(drafts, path_, {}, {}, pick).in1 - drafts.begin());
  // A best-first tree may have done better than its best chain.
  if (&source == chosen_ && tree_size_ > 0) right = std::max(right, tokens - 1);
  source.policy->observe(
      {right == tokens ? right : static_cast<int>(drafts.size()), right, source.drafter->confidences()});
  if (source.traits.cost == DraftCost::kDraftModel && source.budget.drafts > 0)
    warn_if_useless(source.traits, right > 0);
}

// Verification hides a draft model that is wrong for its target, or loaded wrongly, so it has to be said.
void SpeculativeDecoder::warn_if_useless(const DrafterTraits& drafter, bool first_draft_right) {
  constexpr double kEnoughRounds = 24;
  constexpr double kUselessRate = 0.15;
  if (sequence_.settings().sampling.temperature > 1) return;  // No drafter can foresee such tokens.
  Acceptance& seen = context_.costs.history(static_cast<int>(drafter.kind), 0).first_drafts;
  seen.add({first_draft_right ? 1.0 : 0.0, 1});
  if (seen.trials < kEnoughRounds || seen.rate() >= kUselessRate) return;
  warn_once(
      strformat("the {} drafter is almost never right, so it brings no speed-up; check that it was made for this model",
                kind_name(drafter.kind)));
}

namespace {

size_t drafter_bytes(const Settings& settings, const DecodeContext& context, int length, int chunk_rows) {
  const auto bytes = find_kind(settings.speculation.kind).bytes;
  return bytes != nullptr ? bytes(context, length, chunk_rows) : 0;
}

void report_drafts(const Outcome& outcome, Statistics& stats) {
  const Counters& counters = outcome.sequence.counters;
  const SpeculationSettings& settings = outcome.sequence.settings().speculation;
  stats["method"] = kind_name(settings.kind);
  stats["draft_rounds"] = counters.draft_rounds;
  stats["draft_n"] = counters.drafted;
  stats["draft_n_accepted"] = counters.drafts_accepted;
  stats["draft_acceptance_rate"] = ratio(counters.drafts_accepted, counters.drafted);
  stats["draft_tokens_per_round"] = ratio(counters.draft_rounds + counters.drafts_accepted, counters.draft_rounds);
  stats["draft_mean_drafts"] = ratio(counters.drafted, counters.draft_rounds);
  if (settings.kind == DraftKind::kSelf) stats["draft_lora"] = settings.lora && outcome.target.has_draft_lora;
  if (settings.with_lookup) {
    stats["lookup_n"] = counters.from_lookup.drafted;
    stats["lookup_n_accepted"] = counters.from_lookup.accepted;
  }
  if (settings.prediction) {
    stats["accepted_prediction_tokens"] = counters.from_prediction.accepted;
    stats["rejected_prediction_tokens"] = counters.from_prediction.drafted - counters.from_prediction.accepted;
  }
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
    .report = report_drafts,
    .more_names = available_kinds};

}  // namespace stretto
