// Drives the live view for test_live_view.py with text that no small model would write, one step at a time.
//
// Each line of standard input is {"text": "...", "draft": [[text, tokens, settled], ...]}, or null for no news. It is
// answered by a line feed on standard error once it has been drawn.
#include <iostream>
#include <thread>

#include "base/json.h"
#include "cli/live_view.h"

namespace stretto::cli {
namespace {

std::optional<DraftFrame> read_frame(const Json& spans) {
  if (spans.empty()) return std::nullopt;
  DraftFrame frame = {.step = 3, .total_steps = 48};
  for (const Json& span : spans) frame.spans.push_back({.text = span[0], .tokens = span[1], .settled = span[2]});
  return frame;
}

void play(int max_width) {
  LiveView view(Output::results(), max_width);
  for (std::string line; std::getline(std::cin, line);) {
    if (const Json event = parse_json(line, "an event"); !event.is_null()) {
      view.append(event["text"].get<std::string>(), Ink::kPlain);
      view.set_draft(read_frame(event["draft"]));
    }
    std::this_thread::sleep_for(LiveView::kDrawInterval);
    view.refresh();
    std::cerr << '\n';
  }
  view.finish();
}

}  // namespace
}  // namespace stretto::cli

int main(int argc, char** argv) { stretto::cli::play(argc > 1 ? std::stoi(argv[1]) : 0); }
