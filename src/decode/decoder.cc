#include "decode/decoder.h"

#include <algorithm>
#include <utility>

#include "base/rounding.h"

namespace stretto {

Decoder::Decoder(const DecodeContext& context, Sequence& sequence)
    : caches{SequenceCache(context.target.cache_layout(), context.pool)},
      images(context.target, context.pool, sequence),
      context_(context),
      sequence_(sequence),
      sampler_(sequence),
      prompt_block_(context.target.traits().family.prompt_block > 1 ? sequence.settings().masked.block_length : 1),
      initial_size_(prefill_end()) {}

Segment Decoder::target_segment(Variant variant) {
  return {.model = &context_.target,
          .cache = &caches.target,
          .variant = variant,
          .listed_tokens = sequence_.settings().sampling.logprob_tokens,
          .images = images.grids()};
}

int Decoder::chunk_end(int prefill_rows) const {
  if (!prefilling()) return prefill_end();
  const int begin = caches.target.length();
  int end = begin + std::min({tokens_to_prefill(), prefill_rows, sequence_.settings().prefill_step_size});
  for (const int pause : pauses) {
    if (begin < pause) end = std::min(end, pause);
  }
  return images.chunk_end(begin, round_up(end, prompt_block_));
}

std::span<Row> Decoder::plan_prefill(Plan& plan, int prefill_rows) {
  const int begin = caches.target.length();
  const int end = chunk_end(prefill_rows);
  planned_rows_ = end - begin;
  prompt_scores_ = 0;
  if (planned_rows_ == 0) return {};
  const std::span<Row> rows =
      plan.add_blocks(target_segment(), begin, sequence_.tokens().subspan(begin, planned_rows_), prompt_block_);
  images.attach(rows);
  score_prompt(plan, rows);
  return rows;
}

void Decoder::score_prompt(Plan& plan, std::span<Row> rows) {
  for (Row& row : rows) {
    if (row.position < sequence_.prompt_scored() || row.position >= sequence_.prompt_scoring_end()) continue;
    std::vector<Adjustment>& next = plan.new_adjustments();
    next.push_back(forcing(sequence_.tokens()[row.position + 1]));
    plan.score(row, {.adjustments = next, .alternatives = sequence_.settings().prompt_logprobs.value_or(0)});
    ++prompt_scores_;
  }
}

std::span<const Score> Decoder::take_prompt_scores(std::span<const Score> scores) {
  const int count = std::exchange(prompt_scores_, 0);
  for (const Score& score : scores.first(count)) sequence_.report_prompt_score(score);
  return scores.subspan(count);
}

void Decoder::commit_prefill() {
  caches.target.commit(planned_rows_);
  images.release(caches.target.length());
}

}  // namespace stretto
