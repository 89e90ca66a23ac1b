#include "models/drafters/path_head.h"

#include <algorithm>

#include "base/error.h"
#include "models/drafters/draft_parts.h"

namespace stretto {
namespace {

// Each row holds a whole vocabulary of F32 logits, so a large batch goes in parts.
constexpr int kMaxRowsAtOnce = 256;

}  // namespace

PathHead::PathHead(Loader& loader, const Config& keys, const DflashConfig& config, int vocab_size, int head_size)
    : hidden_size_(config.layer.hidden_size),
      rank_(std::max(config.selector_rank, config.markov_rank)),
      top_k_(config.selector_top_k),
      logit_scale_(config.logit_scale) {
  if (config.selector_rank > 0) {
    const std::string selector = config.prefix + "candidate_selector.";
    predecessors_ = loader.matrix(selector + "predecessor_codebook", vocab_size, rank_);
    successors_ = loader.matrix(selector + "successor_codebook", head_size, rank_);
    projection_ = loader.matrix(selector + "hidden_projection", rank_, hidden_size_);
  } else if (config.markov_rank > 0) {
    predecessors_ = loader.matrix(config.prefix + "markov_head.markov_w1", vocab_size, rank_);
    successors_ = loader.matrix(config.prefix + "markov_head.markov_w2", head_size, rank_);
  }
  if (config.confidence_head) load_confidence(loader, keys, config.prefix + "confidence_head.proj");
}

// Trainers' defaults for `confidence_head_with_markov` differ, so without the key the tensor's shape decides.
void PathHead::load_confidence(Loader& loader, const Config& keys, const std::string& module) {
  const std::optional<bool> with_markov = find_setting<bool>(keys, "confidence_head_with_markov");
  try {
    confidence_ = loader.matrix(module, 1, hidden_size_ + (with_markov == false ? 0 : rank_));
  } catch (const Error&) {
    if (with_markov) throw;
    confidence_ = loader.matrix(module, 1, hidden_size_);
  }
  confidence_bias_ = loader.scalar(module + ".bias");
}

void PathHead::score(Pass& pass, RowRange blocks, const Rows& y, const Scoring& head) {
  paths_.clear();
  int requests = 0;
  for (const Segment& segment : pass.segments()) {
    const std::span<const Row> rows = pass.rows().subspan(segment.first_row, segment.rows);
    const auto steps = static_cast<int>(std::ranges::count_if(rows, [](const Row& row) { return row.score >= 0; }));
    if (steps == 0) continue;
    paths_.push_back({rows.front().token, segment.first_row + segment.rows - steps - blocks.first, requests, steps});
    requests += steps;
  }
  for (auto begin = paths_.begin(); begin != paths_.end();) {
    const int limit = begin->first_request + kMaxRowsAtOnce;
    const auto end =
        std::find_if(begin, paths_.end(), [limit](const Path& path) { return path.first_request >= limit; });
    score_paths(pass, {begin, end}, y, head);
    begin = end;
  }
}

void PathHead::list_rows(const Pass& pass, std::span<const Path> paths, const Rows& y) {
  step_rows_.assign(std::ranges::max(paths, {}, &Path::steps).steps, 0);
  states_.clear();
  previous_.clear();
  picks_.clear();
  for (int step = 0; step < std::ssize(step_rows_); ++step) {
    for (const Path& path : paths) {
      if (step >= path.steps) continue;
      const ScoreRequest& request = pass.requests()[path.first_request + step];
      const int score = pass.first_score() + path.first_request + step;
      ++step_rows_[step];
      states_.push_back(reinterpret_cast<const float*>(y.slice(path.first_row + step, 1).data));
      previous_.push_back(step == 0 ? path.bonus : picked_token(score - 1));
      picks_.push_back({score, request.alternatives, request.temperature, request.noise_weight, request.key});
    }
  }
}

void PathHead::score_paths(Pass& pass, std::span<const Path> paths, const Rows& y, const Scoring& head) {
  const Scratch::Scope scope(pass.scratch);
  Backend& backend = pass.backend;
  list_rows(pass, paths, y);
  const int rows = static_cast<int>(picks_.size());
  const auto previous = backend.upload_input<Token>(previous_);
  const auto picks = backend.upload_input<DraftPick>(picks_);

  // y and m stand side by side, as the confidence head reads them.
  const Rows both = pass.scratch.operand(rows, hidden_size_ + rank_);
  const Rows hidden = both.columns(0, hidden_size_);
  backend.gather(backend.upload_input<const float*>(states_), hidden);
  const Rows logits = pass.scratch.f32(rows, head.head->outputs());
  backend.matmul({.x = hidden, .weights = head.head, .out = logits, .scale = logit_scale_});
  if (head.soft_cap > 0 || top_k_ > 0) backend.limit_logits({logits, head.soft_cap, top_k_});
  const Rows projected = projection_ ? project(pass, hidden, *projection_) : Rows();

  RowRange step;
  for (const int count : step_rows_) {
    step = {step.first + step.count, count};
    if (rank_ > 0) {
      const Rows e = pass.scratch.f32(count, rank_);
      const Rows m = step.of(both).columns(hidden_size_, rank_);
      backend.embed(*predecessors_, previous.slice(step.first, count), 1, e);
      if (projection_) {
        backend.gate({.x = e, .gate = step.of(projected), .out = m});
      } else {
        backend.combine({.a = e, .out = m});
      }
      backend.matmul({.x = m, .weights = successors_.get(), .out = step.of(logits), .accumulate = true});
    }
    backend.pick_drafts(
        {.logits = step.of(logits),
         .picks = picks.slice(step.first, count),
         .scores = pass.first_score() + static_cast<int>(pass.requests().size()),
         .token_ids = head.token_ids,
         .confidence =
             confidence_ ? project(pass, step.of(both).columns(0, confidence_->inputs()), *confidence_) : Rows(),
         .confidence_bias = confidence_bias_});
  }
}

}  // namespace stretto
