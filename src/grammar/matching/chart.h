// An Earley recognizer over bytes. A column is the parser's state after some text. Columns never change, so one may be
// advanced by several bytes in turn, and going back is dropping the newest ones.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "grammar/matching/graph.h"

namespace stretto::grammar {

class Chart {
 public:
  static constexpr int kRejected = -1;

  struct Item {
    int node = 0;     // A state or a terminal, as the graph numbers them.
    int frame = 0;    // Says where to go on when its rule ends. Frame 0 ends the match.
    int repeats = 0;  // Of the state's call.
    Cursor cursor;    // Within a terminal.

    auto operator<=>(const Item&) const = default;  // NOLINT(modernize-use-nullptr): the implicit 0 is no pointer.
  };

  // The graph must outlive the chart.
  explicit Chart(const Graph& graph);

  // Adds the column of these items, and of all that they lead to without a byte.
  int add_column(std::span<const Item> items);

  // The items of `column` that take the byte, moved past it. They are valid until the next call.
  std::span<const Item> scan(int column, uint8_t byte);

  int advance(int column, uint8_t byte) {
    const std::span<const Item> moved = scan(column, byte);
    return moved.empty() ? kRejected : add_column(moved);
  }

  void drop_after(int column);

  // Those that wait for a byte.
  std::span<const Item> items(int column) const;
  bool is_complete(int column) const { return columns_[column].complete; }
  const Graph& graph() const { return graph_; }

 private:
  // Each size is that of the array once the column had been added.
  struct Column {
    size_t items = 0;
    size_t frames = 0;
    size_t links = 0;
    bool complete = false;
  };

  // One call of a rule at one place, with the list of the items that go on after it.
  struct Frame {
    int first_link = -1;
    bool matched_nothing = false;
  };

  struct Link {
    Item item;
    int next;
  };

  // What is known of a node while a column is being added; stale unless `round` is the present one.
  struct Note {
    uint64_t round = 0;
    int first_link = -1;  // Into `queue_`.
    int frame = -1;
  };

  Note& note(int node);
  void enqueue(const Item& item);
  void expand(const Item& item);
  void enter(int callee, int frame);
  void call(int callee, const Item& after);
  void end_rule(int frame);

  const Graph& graph_;
  std::vector<Column> columns_;
  std::vector<Item> items_;
  std::vector<Frame> frames_;
  std::vector<Link> links_;

  std::vector<Item> scanned_;
  std::vector<Link> queue_;
  std::vector<Note> notes_;
  uint64_t round_ = 0;
  size_t first_new_frame_ = 0;
  bool complete_ = false;
};

}  // namespace stretto::grammar
