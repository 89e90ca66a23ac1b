#include <functional>

#include "cli/commands.h"
#include "cli/status_line.h"

namespace stretto::cli {

int run(const BenchCommand& command) {
  StatusLine status;
  BenchOptions options = command.options;
  options.engine.on_progress = std::bind_front(&StatusLine::show_file, &status);
  options.on_status = std::bind_front(&StatusLine::show, &status);
  const BenchReport report = run_bench(options);
  status.clear();
  if (command.json) {
    Output::results().write_json_line(report.json);
  } else {
    Output::results().write_text(report.text);
  }
  return kExitSuccess;
}

}  // namespace stretto::cli
