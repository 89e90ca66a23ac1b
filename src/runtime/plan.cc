#include "runtime/plan.h"

#include <algorithm>
#include <functional>

namespace stretto {
namespace {

Row block_row(int block_begin, std::span<const Token> block, int index) {
  return {.token = block[index],
          .position = block_begin + index,
          .slot = block_begin + index,
          .block_begin = block_begin,
          .block_end = block_begin + static_cast<int>(block.size()),
          .window_end = block_begin + 1};
}

}  // namespace

void Plan::clear() {
  segments_.clear();
  rows_.clear();
  requests_.clear();
  adjustments_used_ = 0;
}

std::span<Row> Plan::add(Segment segment, size_t rows) {
  segment.first_row = static_cast<int>(rows_.size());
  segment.rows = static_cast<int>(rows);
  segments_.push_back(segment);
  rows_.resize(rows_.size() + rows);
  return std::span(rows_).last(rows);
}

std::span<Row> Plan::add_causal(const Segment& segment, int position, std::span<const Token> tokens) {
  return add_blocks(segment, position, tokens, 1);
}

std::span<Row> Plan::add_block(const Segment& segment, int position, std::span<const Token> tokens) {
  return add_blocks(segment, position, tokens, static_cast<int>(tokens.size()));
}

std::span<Row> Plan::add_blocks(const Segment& segment, int position, std::span<const Token> tokens, int block) {
  const std::span<Row> rows = add(segment, tokens.size());
  for (int first = 0; first < std::ssize(rows); first += block) {
    for (int i = 0; i < block; ++i) rows[first + i] = block_row(position + first, tokens.subspan(first, block), i);
  }
  return rows;
}

std::span<Row> Plan::add_block_rows(const Segment& segment, int position, std::span<const Token> tokens,
                                    std::span<const int> indices) {
  const std::span<Row> rows = add(segment, indices.size());
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = block_row(position, tokens, indices[i]);
  return rows;
}

std::span<Row> Plan::add_tree(const Segment& segment, int position, std::span<const Token> tokens,
                              std::span<const int> parents) {
  const std::span<Row> rows = add_causal(segment, position, tokens);
  // Parents that strictly ascend are a chain, whose slots are its positions.
  if (std::ranges::adjacent_find(parents, std::greater_equal()) == parents.end()) return rows;
  for (int i = 1; i < std::ssize(rows); ++i) {
    const Row& parent = rows[parents[i]];
    rows[i] = block_row(parent.position + 1, tokens.subspan(i, 1), 0);
    rows[i].slot = position + i;
    rows[i].path = parent.path | uint64_t{1} << (i - 1);
  }
  return rows;
}

int Plan::score(Row& row, const ScoreRequest& request) {
  row.score = static_cast<int>(requests_.size());
  requests_.push_back(request);
  return row.score;
}

std::vector<Adjustment>& Plan::new_adjustments() {
  if (adjustments_used_ == adjustments_.size()) adjustments_.emplace_back();
  std::vector<Adjustment>& storage = adjustments_[adjustments_used_++];
  storage.clear();
  return storage;
}

void Plan::reserve_slots() const {
  for (const Segment& segment : segments_) {
    int slots = 0;
    for (const Row& row : rows(segment)) slots = std::max(slots, row.slot + 1);
    segment.cache->reserve(slots);
  }
}

}  // namespace stretto
