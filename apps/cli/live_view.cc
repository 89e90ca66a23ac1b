#include "cli/live_view.h"

#include <unistd.h>

#include <algorithm>

#include "base/format.h"

namespace stretto::cli {
namespace {

constexpr std::string_view kEraseRow = "\r\033[K";
constexpr std::string_view kEraseBelow = "\033[J";
constexpr std::string_view kClipRows = "\033[?7l";
constexpr std::string_view kWrapRows = "\033[?7h";
constexpr std::string_view kHiddenToken = "░░";

// For the step count, and to keep the row above the region in sight.
constexpr int kSpareRows = 2;

}  // namespace

LiveView::LiveView(Output terminal, int max_width) : terminal_(terminal), max_width_(max_width) {
  // An echoed key would move the cursor. A background job must leave the terminal's mode alone.
  termios mode{};
  if (tcgetpgrp(terminal_.descriptor()) != getpgrp() || tcgetattr(terminal_.descriptor(), &mode) != 0) return;
  saved_mode_ = mode;
  mode.c_lflag &= ~ECHO;
  tcsetattr(terminal_.descriptor(), TCSANOW, &mode);
}

LiveView::~LiveView() {
  if (saved_mode_) tcsetattr(terminal_.descriptor(), TCSANOW, &*saved_mode_);
}

void LiveView::append(std::string_view text, Ink ink) {
  append_cells(unfinished_, text, ink);
  changed_ = true;
}

void LiveView::set_draft(std::optional<DraftFrame> frame) {
  changed_ = changed_ || draft_ || frame;
  draft_ = std::move(frame);
}

void LiveView::refresh() {
  if (std::chrono::steady_clock::now() >= next_draw_ && (changed_ || terminal_.size() != window_)) draw();
}

void LiveView::finish() {
  draft_.reset();
  if (!unfinished_.empty() && unfinished_.back().text != "\n") append("\n", Ink::kPlain);
  draw();
}

void LiveView::draw() {
  window_ = terminal_.size();
  std::string bytes = take_finished_rows();
  bytes += paint_region();
  terminal_.write(bytes);
  changed_ = false;
  next_draw_ = std::chrono::steady_clock::now() + kDrawInterval;
}

// The last column stays empty, because terminals differ on where writing to it leaves the cursor.
int LiveView::columns() const {
  const int available = std::max(window_.columns - 1, 1);
  return max_width_ > 0 ? std::min(max_width_, available) : available;
}

std::string LiveView::take_finished_rows() {
  const std::vector<Row> rows = wrap(unfinished_, columns());
  std::string bytes;
  for (size_t i = 0; i + 1 < rows.size(); ++i) bytes += strformat("{}{}\n", kEraseRow, terminal_.paint(rows[i]));
  unfinished_.erase(unfinished_.begin(), unfinished_.end() - std::ssize(rows.back()));
  return bytes;
}

std::string LiveView::paint_region() const {
  std::vector<Cell> cells = unfinished_;
  if (draft_) append_draft(cells, *draft_);
  std::vector<Row> rows = wrap(cells, columns());
  rows.resize(std::min<size_t>(rows.size(), std::max(window_.rows - kSpareRows, 1)));
  std::vector<Cell> steps;
  if (draft_ && window_.rows > kSpareRows) {
    append_cells(steps, strformat("step {} of at most {}", draft_->step, draft_->total_steps), Ink::kDim);
    rows.push_back(wrap(steps, columns()).front());
  }

  // Clipping keeps the count of rows right where the terminal takes a character to be wider than Unicode does.
  std::string bytes(kClipRows);
  for (const Row& row : rows) {
    bytes += strformat("{}{}{}", &row == rows.data() ? "" : "\n", kEraseRow, terminal_.paint(row));
  }
  bytes += kEraseBelow;
  if (rows.size() > 1) bytes += strformat("\033[{}A", rows.size() - 1);
  return bytes + strformat("\r{}", kWrapRows);
}

void LiveView::append_draft(std::vector<Cell>& cells, const DraftFrame& frame) const {
  for (const DraftSpan& span : frame.spans) {
    if (span.settled) {
      append_cells(cells, span.text, Ink::kAccent);
    } else if (terminal_.has_colour() && !span.text.empty()) {
      std::string guess = span.text;
      std::ranges::replace(guess, '\n', ' ');  // Or the rows below would jump with every step.
      append_cells(cells, guess, Ink::kDim);
    } else {
      for (int i = 0; i < span.tokens; ++i) append_cells(cells, strformat(" {}", kHiddenToken), Ink::kDim);
    }
  }
}

}  // namespace stretto::cli
