#include "grammar/matching/chart.h"

#include <algorithm>

#include "base/error.h"

namespace stretto::grammar {
namespace {

constexpr size_t kMaxColumnItems = 20'000;

}  // namespace

Chart::Chart(const Graph& graph) : graph_(graph), frames_(1), notes_(graph.nodes()) {}

std::span<const Chart::Item> Chart::items(int column) const {
  const size_t begin = column == 0 ? 0 : columns_[column - 1].items;
  return std::span(items_).subspan(begin, columns_[column].items - begin);
}

void Chart::drop_after(int column) {
  columns_.resize(column + 1);
  items_.resize(columns_.back().items);
  frames_.resize(columns_.back().frames);
  links_.resize(columns_.back().links);
}

std::span<const Chart::Item> Chart::scan(int column, uint8_t byte) {
  scanned_.clear();
  for (const Item& item : items(column)) {
    if (const Terminal* terminal = graph_.terminal(item.node)) {
      if (Item moved = item; terminal->step(moved.cursor, byte)) scanned_.push_back(moved);
      continue;
    }
    for (const Graph::Edge& edge : graph_.states[item.node].edges) {
      if (edge.first <= byte && byte <= edge.last) scanned_.push_back({edge.target, item.frame});
    }
  }
  return scanned_;
}

int Chart::add_column(std::span<const Item> items) {
  ++round_;
  first_new_frame_ = frames_.size();
  complete_ = false;
  queue_.clear();
  for (const Item& item : items) enqueue(item);
  for (size_t i = 0; i < queue_.size(); ++i) expand(Item(queue_[i].item));  // NOLINT(modernize-loop-convert): it grows.
  columns_.push_back({items_.size(), frames_.size(), links_.size(), complete_});
  return static_cast<int>(columns_.size()) - 1;
}

Chart::Note& Chart::note(int node) {
  if (notes_[node].round != round_) notes_[node] = {round_};
  return notes_[node];
}

void Chart::enqueue(const Item& item) {
  int& first = note(item.node).first_link;
  for (int link = first; link >= 0; link = queue_[link].next) {
    if (queue_[link].item == item) return;
  }
  if (queue_.size() == kMaxColumnItems) reject("the grammar is too ambiguous to follow");
  queue_.push_back({item, first});
  first = static_cast<int>(queue_.size()) - 1;
}

void Chart::expand(const Item& item) {
  if (const Terminal* terminal = graph_.terminal(item.node)) {
    if (terminal->can_continue(item.cursor)) items_.push_back(item);
    if (terminal->is_complete(item.cursor)) end_rule(item.frame);
    return;
  }
  const Graph::State& state = graph_.states[item.node];
  if (!state.edges.empty()) items_.push_back(item);
  if (state.ends_rule) end_rule(item.frame);
  for (const int target : state.jumps) enqueue({target, item.frame});
  for (const Graph::Call& next : state.calls) {
    const Graph::State& after = graph_.states[next.target];
    if (next.least != 1 || next.most != 1) {
      if (item.repeats >= next.least) enqueue({next.target, item.frame});
      const int repeats = next.most == kUnbounded ? std::min(item.repeats, next.least) : item.repeats;
      if (repeats < next.most) call(next.callee, {item.node, item.frame, repeats + 1});
    } else if (after.ends_rule && after.edges.empty() && after.calls.empty() && after.jumps.empty()) {
      enter(next.callee, item.frame);  // A tail call needs no frame, which keeps right recursion linear.
    } else {
      call(next.callee, {next.target, item.frame});
    }
  }
}

void Chart::enter(int callee, int frame) {
  const Terminal* terminal = graph_.terminal(callee);
  enqueue({.node = callee, .frame = frame, .cursor = terminal != nullptr ? terminal->start() : Cursor{}});
}

// An empty match does not count as a repeat. The least count of a rule that may be empty is 0.
void Chart::call(int callee, const Item& after) {
  int& frame = note(callee).frame;
  if (frame < 0) {
    frame = static_cast<int>(frames_.size());
    frames_.emplace_back();
    enter(callee, frame);
  }
  links_.push_back({after, frames_[frame].first_link});
  frames_[frame].first_link = static_cast<int>(links_.size()) - 1;
  if (frames_[frame].matched_nothing && after.repeats == 0) enqueue(after);
}

void Chart::end_rule(int frame) {
  complete_ |= frame == 0;
  const bool is_empty = static_cast<size_t>(frame) >= first_new_frame_;
  if (is_empty) frames_[frame].matched_nothing = true;
  for (int link = frames_[frame].first_link; link >= 0; link = links_[link].next) {
    if (!is_empty || links_[link].item.repeats == 0) enqueue(links_[link].item);
  }
}

}  // namespace stretto::grammar
