// The one primitive: a ragged batch of segments that go through a model together.
#pragma once

#include <initializer_list>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "runtime/plan.h"
#include "runtime/scratch.h"

namespace stretto {

struct RowRange {
  int first = 0;
  int count = 0;

  Rows of(const Rows& rows) const { return rows.slice(first, count); }
};

// Which KV a row attends to in a kind of layer.
struct KvRule {
  int group = 0;               // Among the cache's page groups.
  int window = 0;              // 0 has no limit.
  bool causal = false;         // Rows do not see the later rows of their block.
  bool strict_window = false;  // The window ends at each row's own position, and cuts into its block too.
};

// What a model's `forward` reads. Segments are sorted by variant, so each variant is one range of rows.
class Pass {
 public:
  explicit Pass(Backend& device) : backend(device), scratch(device) {}

  Backend& backend;
  Scratch scratch;

  int size() const { return static_cast<int>(rows_.size()); }
  std::span<const Row> rows() const { return rows_; }
  std::span<const Segment> segments() const { return segments_; }
  RowRange all() const { return {0, size()}; }
  RowRange range(Variant variant) const;

  // One value for each row in the range, on the device.
  template <class T, class Function>
  DeviceSpan<const T> upload_each(RowRange range, Function value_of) {
    bytes_.resize(range.count * sizeof(T));
    T* values = reinterpret_cast<T*>(bytes_.data());
    for (int i = 0; i < range.count; ++i) values[i] = value_of(rows_[range.first + i]);
    return backend.upload_input<T>({values, static_cast<size_t>(range.count)});
  }
  DeviceSpan<const Token> tokens(RowRange range);
  DeviceSpan<const float* const> inputs(RowRange range);

  // Empty if no row has that output.
  DeviceSpan<float* const> outputs(float* Row::*output);

  // `range` is all rows or one variant's.
  const AttentionPlan* plan_attention(RowRange range, const AttentionShape& shape, const KvRule& rule);

  // Also moves each cache's state up to the segment's last settled row, as the ops that take these will.
  DeviceSpan<const DeltaNetSegment> advance_recurrent_states();

  // Most rows of a prompt want no score or hidden state, so they matter only for their keys and values. This says
  // whether there are enough such rows to pay for `drop_rows`.
  bool has_rows_to_drop() const;

  // Removes those rows from the pass, and replaces each of the F32 `activations` with a copy of its other rows.
  // Whatever was uploaded or planned for the rows before is then out of date.
  void drop_rows(std::initializer_list<Rows*> activations);

  // A row of `x` for each score request: `x` itself if every row has exactly one, or else a copy.
  Rows scored_rows(const Rows& x);
  bool wants_scores() const { return !requests_.empty(); }

  // Queues the head. The pass fills in `requests` and `first_score`.
  void score(Scoring op);

  // For a model that picks its tokens with other ops than `score`: request i's result is score first_score() + i.
  std::span<const ScoreRequest> requests() const { return requests_; }
  int first_score() const { return first_score_; }

 private:
  friend class Runner;

  Rows copy_rows(const Rows& x, std::span<const int> rows);

  bool keeps_all_rows_ = false;
  std::vector<Segment> segments_;
  std::vector<Row> rows_;
  std::vector<ScoreRequest> requests_;  // In the order of their rows.
  std::vector<int> request_rows_;       // The row of each request.
  int first_score_ = 0;

  // Reused from pass to pass.
  std::vector<std::byte> bytes_;
  std::vector<KvSegment> kv_segments_;
  std::vector<KvRow> kv_rows_;
  std::vector<DeltaNetSegment> recurrent_segments_;
  std::vector<const float*> copied_;
};

}  // namespace stretto
