#include "decode/diffusion/canvas_diffusion.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/keyed_random.h"

namespace stretto {

CanvasDecoder::CanvasDecoder(const DecodeContext& context, Sequence& sequence)
    : Decoder(context, sequence), settings_(sequence.settings().canvas), given_(sequence) {
  if (Constraint* constraint = sampler_.constraint()) guide_.emplace(sequence, *constraint);
}

void CanvasDecoder::plan(Plan& plan, int prefill_rows) {
  if (tokens_to_prefill() > 0) {
    plan_prefill(plan, prefill_rows);
  } else {
    plan_step(plan);
  }
}

void CanvasDecoder::begin() {
  const int longest = context_.target.traits().canvas_length;
  const int size =
      settings_.full_canvas
          ? longest
          : std::min({longest, settings_.max_length, std::max(given_.rows_wanted(), settings_.min_length)});
  step_ = restarted_at_ = 0;
  canvas_.resize(size);
  score_rows(0, size);
  beliefs_.assign(size, {});
  cells_.assign(size, {});
  for (int row = 0; row < size; ++row) {
    const auto [kind, token] = given_[row];
    canvas_[row] = token;
    cells_[row] = {token, /*settled=*/kind == GivenKind::kPinned};
    if (kind == GivenKind::kHole) renoise(row);
    if (kind == GivenKind::kPinned) beliefs_[row] = given_score(token);
  }
  result_ = beliefs_;
  conditioned_.assign(size, false);
  previous_best_.assign(size, kNoToken);
  stable_steps_ = 0;
  sequence_.counters.blocks += 1;
  sequence_.counters.canvas_tokens += size;
  start_canvas();
  if (sequence_.settings().draft_frames) sequence_.show(cells_, 0, settings_.steps);
  if (scored_.empty()) emit(size);
}

void CanvasDecoder::score_rows(int begin, int end) {
  forward_.resize(size());
  std::iota(forward_.begin(), forward_.end(), 0);
  scored_.assign(forward_.begin() + begin, forward_.begin() + end);
  std::erase_if(scored_, [this](int row) { return given_.is_pinned(row); });
}

void CanvasDecoder::plan_step(Plan& plan) {
  if (soft_embeddings_.count() < size()) {
    soft_embeddings_ = HiddenRows(context_.pool, size(), context_.target.traits().hidden_size);
  }
  const int position = caches.target.length();
  const float temperature =
      belief_temperature(steering() ? std::min(step_ - restarted_at_, settings_.steps - 1) : step_);
  auto next_scored = scored_.begin();
  for (Row& row : plan.add_block_rows(target_segment(Variant::kDecoder), position, canvas_, forward_)) {
    const int index = row.position - position;
    if (conditioned_[index]) row.input = soft_embeddings_.row(index);
    if (next_scored == scored_.end() || *next_scored != index) continue;
    ++next_scored;
    ScoreRequest request = sampler_.denoising(row.position, step_ + 1);
    request.temperature *= temperature;
    request.belief_temperature = temperature;
    request.belief_top_k = belief_top_k();
    request.soft_embedding = soft_embeddings_.row(index);
    given_.restrict(index, plan, request);
    if (guide_) guide_->restrict(index, plan, request);
    plan.score(row, request);
  }
}

void CanvasDecoder::take(std::span<const Score> scores) {
  if (tokens_to_prefill() > 0) {
    commit_prefill();
    if (tokens_to_prefill() == 0) begin();
    return;
  }
  for (size_t i = 0; i < scores.size(); ++i) {
    beliefs_[scored_[i]] = scores[i];
    cells_[scored_[i]].token = scores[i].best;
    conditioned_[scored_[i]] = true;
  }
  ++step_;
  sequence_.counters.denoise_passes += 1;
  sequence_.counters.layer_rows += std::ssize(forward_);
  sequence_.counters.head_rows += std::ssize(scored_);

  int finished = 0;
  if (steering()) {
    finished = steer();
  } else if (const int settled = denoise(); settled > 0) {
    finished = guide_ ? follow_grammar([settled](int row) { return row < settled; }) : settled;
  }
  if (sequence_.settings().draft_frames && (finished > 0 || step_ == 1 || step_ % settings_.frame_interval == 0)) {
    for (int row = 0; row < finished; ++row) cells_[row] = {result_[row].token, /*settled=*/true};
    sequence_.show(std::span(cells_).first(finished > 0 ? finished : size()), step_, std::max(step_, settings_.steps));
  }
  if (guide_ && finished > 0) guide_->end_block();
  emit(finished);
}

void CanvasDecoder::emit(int count) {
  for (const Score& score : std::span(result_).first(count)) {
    if (!sequence_.emit(score, given_.ends_in_free_tokens(repeat_guard()) ? repeat_guard() : 0)) break;
  }
}

// Once the grammar steers, both denoisers do the same: each step accepts the first open row and those under the entropy
// bound, whatever earlier steps accepted. When the steps are used up, it accepts every row.
int CanvasDecoder::steer() {
  const int trusted = rank_by_entropy();
  if (step_ - restarted_at_ < settings_.steps) chosen_.resize(trusted);
  chosen_.push_back(guide_->pinned());
  for (const int row : scored_) {
    result_[row] = beliefs_[row];
    cells_[row].settled = false;
  }
  for (const int row : chosen_) cells_[row].settled = true;
  return follow_grammar([this](int row) { return cells_[row].settled; });
}

int CanvasDecoder::follow_grammar(const std::function<bool(int row)>& is_settled) {
  const bool stale = guide_->pin(result_, is_settled);
  const int pinned = guide_->pinned();
  if (guide_->has_pinned_all(size())) return pinned;

  if (stale) restarted_at_ = step_;
  for (int row = 0; row < size(); ++row) {
    if (row < pinned) {
      cells_[row] = {result_[row].token, /*settled=*/true};
      // A belief in another token would contradict the row's input.
      if (beliefs_[row].best != result_[row].token || beliefs_[row].best_probability < 0.5F) conditioned_[row] = false;
    } else if (stale) {
      cells_[row].settled = false;
      conditioned_[row] = false;
    }
    canvas_[row] = result_[row].token;
    if (!cells_[row].settled) renoise(row);
  }
  score_rows(pinned, size());
  return 0;
}

void CanvasDecoder::renoise(int row) {
  canvas_[row] = canvas_noise(sequence_, context_.target, caches.target.length() + row, step_);
}

int CanvasDecoder::rank_by_entropy() {
  chosen_ = scored_;
  std::ranges::sort(chosen_, {}, [&](int row) { return std::pair(beliefs_[row].entropy, row); });
  int count = 0;
  for (double before = 0; count < std::ssize(chosen_) && before <= settings_.entropy_bound; ++count) {
    before += beliefs_[chosen_[count]].entropy;
  }
  return count;
}

bool CanvasDecoder::is_stable() {
  bool same = true;
  double entropy = 0;
  for (const int row : scored_) {
    same &= std::exchange(previous_best_[row], beliefs_[row].best) == beliefs_[row].best;
    entropy += beliefs_[row].entropy;
  }
  stable_steps_ = same ? stable_steps_ + 1 : 0;
  return stable_steps_ >= settings_.stable_steps && entropy / scored_.size() < settings_.settled_entropy;
}

int CanvasDecoder::settle_on_best(int count) {
  for (int row = 0; row < count; ++row) {
    result_[row] = beliefs_[row];
    result_[row].token = beliefs_[row].best;
    result_[row].logprob = beliefs_[row].best_logprob;
  }
  return count;
}

Token canvas_noise(const Sequence& sequence, const Target& target, int position, int step) {
  return static_cast<Token>(position_key(sequence.settings().sampling.seed, position, step) %
                            target.traits().vocab_size);
}

size_t canvas_bytes(const Settings& /*settings*/, const DecodeContext& context, int /*length*/, int /*chunk_rows*/) {
  return HiddenRows::bytes(context.target.traits().canvas_length, context.target.traits().hidden_size);
}

void report_canvases(const Outcome& outcome, Statistics& stats) {
  const Sequence& sequence = outcome.sequence;
  const Counters& counters = sequence.counters;
  const double seconds = outcome.generation_seconds;
  if (sequence.grammar()) stats["diffusion_steered"] = sequence.steered;
  stats["diffusion_canvas_index"] = counters.blocks;
  stats["diffusion_block_complete"] = sequence.finish_reason().has_value();
  stats["diffusion_canvas_tokens"] = counters.canvas_tokens;
  stats["diffusion_denoising_steps"] = counters.denoise_passes;
  stats["diffusion_work_tokens"] = counters.layer_rows;
  stats["diffusion_head_tokens"] = counters.head_rows;
  stats["diffusion_canvas_tps"] = ratio(counters.canvas_tokens, seconds);
  stats["diffusion_work_tps"] = ratio(counters.layer_rows, seconds);
}

}  // namespace stretto
