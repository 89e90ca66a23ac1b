#include "runtime/pass.h"

#include <algorithm>
#include <functional>

#include "base/error.h"

namespace stretto {
namespace {

bool wants_output(const Row& row) { return row.score >= 0 || row.hidden != nullptr; }

}  // namespace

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

// The rows that stay are projected to keys and values a second time, and on a GPU a few rows cost as much as one.
bool Pass::has_rows_to_drop() const {
  constexpr int kMinDroppedRows = 64;
  const auto kept = static_cast<int>(std::ranges::count_if(rows_, wants_output));
  return !keeps_all_rows_ && size() - kept >= std::max(kMinDroppedRows, kept / 4);
}

void Pass::drop_rows(std::initializer_list<Rows*> activations) {
  std::vector<int> kept;
  for (Segment& segment : segments_) {
    const auto first = static_cast<int>(kept.size());
    for (int row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
      if (wants_output(rows_[row])) kept.push_back(row);
    }
    segment.first_row = first;
    segment.rows = static_cast<int>(kept.size()) - first;
  }
  std::erase_if(segments_, [](const Segment& segment) { return segment.rows == 0; });
  std::erase_if(rows_, std::not_fn(wants_output));
  for (int& row : request_rows_) row = static_cast<int>(std::ranges::lower_bound(kept, row) - kept.begin());
  for (Rows* x : activations) {
    if (*x && !kept.empty()) *x = copy_rows(*x, kept);
  }
}

Rows Pass::scored_rows(const Rows& x) {
  if (request_rows_.size() == rows_.size() && std::ranges::adjacent_find(request_rows_) == request_rows_.end())
    return x;
  return copy_rows(x, request_rows_);
}

Rows Pass::copy_rows(const Rows& x, std::span<const int> rows) {
  copied_.clear();
  for (const int row : rows) copied_.push_back(reinterpret_cast<const float*>(x.slice(row, 1).data));
  const Rows copy = scratch.f32(static_cast<int>(rows.size()), x.width);
  backend.gather(backend.upload_input<const float*>(copied_), copy);
  return copy;
}

void Pass::score(Scoring op) {
  op.requests = requests_;
  op.first_score = first_score_;
  backend.score(op);
}

}  // namespace stretto
