#pragma once

#include <termios.h>

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/output.h"
#include "stretto/result.h"

namespace stretto::cli {

// Shows a reply forming in place on a terminal.
//
// A finished row is written once and scrolls away like any other output. Below those lies the live region: the
// unfinished row and as much of the draft as the window holds. Between draws the cursor rests at the region's start, so
// erasing it needs no count of rows, which a terminal that rewraps on a resize would make wrong.
class LiveView {
 public:
  static constexpr std::chrono::milliseconds kDrawInterval{50};

  LiveView(Output terminal, int max_width);
  LiveView(const LiveView&) = delete;
  LiveView& operator=(const LiveView&) = delete;
  ~LiveView();

  // Final text.
  void append(std::string_view text, Ink ink);

  // Replaces the draft that follows the final text.
  void set_draft(std::optional<DraftFrame> frame);

  // Draws if the text or the window has changed, at most once in kDrawInterval.
  void refresh();

  // Leaves only the final text.
  void finish();

 private:
  void draw();
  int columns() const;
  std::string take_finished_rows();
  std::string paint_region() const;
  void append_draft(std::vector<Cell>& cells, const DraftFrame& frame) const;

  Output terminal_;
  int max_width_;
  std::optional<termios> saved_mode_;
  std::vector<Cell> unfinished_;  // Final text that is not in a finished row yet.
  std::optional<DraftFrame> draft_;
  bool changed_ = false;
  WindowSize window_;
  std::chrono::steady_clock::time_point next_draw_;
};

}  // namespace stretto::cli
