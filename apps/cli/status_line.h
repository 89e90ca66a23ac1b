#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "cli/output.h"
#include "stretto/engine.h"

namespace stretto::cli {

// A line of progress on standard error that is rewritten in place, and gone at the end.
class StatusLine {
 public:
  StatusLine() = default;
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;
  ~StatusLine() { clear(); }

  // Shows nothing but on a terminal.
  void show(std::string_view text);
  void clear();

  // Where there is no terminal, logs each file once.
  void show_file(std::string_view file, uint64_t done_bytes, uint64_t total_bytes);

 private:
  Output output_ = Output::messages();
  std::chrono::steady_clock::time_point next_draw_;
  bool visible_ = false;
  std::string logged_file_;
};

// Shows the progress of any download.
Engine load_engine(EngineOptions options);

}  // namespace stretto::cli
