#include "runtime/pass.h"

#include <algorithm>

#include "base/error.h"

namespace stretto {

RowRange Pass::range(Variant variant) const {
  RowRange range;
  for (const Segment& segment : segments_) {
    if (segment.variant < variant) range.first += segment.rows;
    if (segment.variant == variant) range.count += segment.rows;
  }
  return range;
}

DeviceSpan<const Token> Pass::tokens(RowRange range) {
  return upload_each<Token>(range, [](const Row& row) { return row.token; });
}

DeviceSpan<const float* const> Pass::inputs(RowRange range) {
  return upload_each<const float*>(range, [](const Row& row) { return row.input; });
}

DeviceSpan<float* const> Pass::outputs(float* Row::*output) {
  if (std::ranges::none_of(rows_, [output](const Row& row) { return row.*output != nullptr; })) return {};
  return upload_each<float*>(all(), [output](const Row& row) { return row.*output; });
}

const AttentionPlan* Pass::plan_attention(RowRange range, const AttentionShape& shape, const KvRule& rule) {
  kv_segments_.clear();
  for (const Segment& segment : segments_) {
    if (segment.first_row < range.first || segment.first_row >= range.first + range.count) continue;
    kv_segments_.push_back({segment.rows, segment.cache->page_table(rule.group), segment.variant == Variant::kDecoder});
  }
  kv_rows_.clear();
  for (const Row& row : rows().subspan(range.first, range.count)) {
    int lo = 0;
    if (rule.window > 0) {
      lo =
          rule.strict_window ? row.position + 1 - rule.window : std::min(row.block_begin, row.window_end - rule.window);
    }
    kv_rows_.push_back({row.slot, std::max(lo, 0), rule.causal ? row.position + 1 : row.block_end, row.path});
  }
  return backend.plan_attention(shape, kv_segments_, kv_rows_);
}

DeviceSpan<const DeltaNetSegment> Pass::advance_recurrent_states() {
  recurrent_segments_.clear();
  for (const Segment& segment : segments_) {
    SequenceCache& cache = *segment.cache;
    const int settled = segment.rows - segment.drafts;
    STRETTO_CHECK(segment.drafts <= kMaxTentativeRows);
    recurrent_segments_.push_back(
        {cache.state(), segment.first_row, segment.rows, cache.length() - cache.state_length(), settled});
    cache.set_state_length(cache.length() + settled);
  }
  return backend.upload_input<DeltaNetSegment>(recurrent_segments_);
}

Rows Pass::scored_rows(const Rows& x) {
  if (request_rows_.size() == rows_.size() && std::ranges::adjacent_find(request_rows_) == request_rows_.end())
    return x;
  scored_.clear();
  for (const int row : request_rows_) scored_.push_back(reinterpret_cast<const float*>(x.slice(row, 1).data));
  const Rows copy = scratch.f32(static_cast<int>(scored_.size()), x.width);
  backend.gather(backend.upload_input<const float*>(scored_), copy);
  return copy;
}

void Pass::score(Scoring op) {
  op.requests = requests_;
  op.first_score = first_score_;
  backend.score(op);
}

}  // namespace stretto
