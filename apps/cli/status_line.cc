#include "cli/status_line.h"

#include <functional>

#include "base/format.h"

namespace stretto::cli {
namespace {

constexpr std::chrono::milliseconds kDrawInterval{100};
constexpr std::string_view kEraseLine = "\r\033[K";

}  // namespace

void StatusLine::show(std::string_view text) {
  const auto now = std::chrono::steady_clock::now();
  if (!output_.moves_cursor() || (visible_ && now < next_draw_)) return;
  std::vector<Cell> cells;
  append_cells(cells, text, Ink::kDim);
  output_.write(std::string(kEraseLine) + output_.paint(wrap(cells, output_.size().columns - 1).front()));
  visible_ = true;
  next_draw_ = now + kDrawInterval;
}

void StatusLine::clear() {
  if (visible_) output_.write(kEraseLine);
  visible_ = false;
}

void StatusLine::show_file(std::string_view file, uint64_t done_bytes, uint64_t total_bytes) {
  if (!output_.moves_cursor()) {
    if (file != logged_file_) output_.write(strformat("{} ({})\n", printable(file), format_bytes(total_bytes)));
    logged_file_ = file;
  } else if (done_bytes < total_bytes) {
    show(strformat("{:3}%  {} of {}  {}", done_bytes * 100 / total_bytes, format_bytes(done_bytes),
                   format_bytes(total_bytes), file));
  } else {
    clear();
  }
}

Engine load_engine(EngineOptions options) {
  StatusLine status;
  options.on_progress = std::bind_front(&StatusLine::show_file, &status);
  return Engine(options);
}

}  // namespace stretto::cli
