#include "cli/reply.h"

#include <algorithm>
#include <functional>

#include "base/format.h"
#include "base/json.h"
#include "cli/interrupt.h"
#include "cli/live_view.h"
#include "statistic.h"

namespace stretto::cli {
namespace {

// Sends each part of a reply to its place, and ends one part's line before another begins.
class ReplyPrinter {
 public:
  ReplyPrinter(bool live, int max_width) {
    if (live) view_.emplace(text_.output, max_width);
  }

  void print(const Event& event) {
    write(reasoning_, event.added.reasoning);
    if (!event.added.text.empty() || !event.added.tool_calls.empty()) end_line(reasoning_);
    write(text_, event.added.text);
    for (const ToolCall& call : event.added.tool_calls) {
      end_line(text_);
      write(text_, strformat("{{\"name\": {}, \"arguments\": {}}}\n", dump_json(call.name), call.arguments));
    }
    // Speculative drafts last one pass, which is too short to read.
    if (view_) view_->set_draft(event.frame && event.frame->total_steps > 0 ? event.frame : std::nullopt);
  }

  void refresh() {
    if (view_) view_->refresh();
  }

  void finish() {
    end_line(reasoning_);
    end_line(text_);
    if (view_) view_->finish();
  }

 private:
  struct Channel {
    Output output;
    Ink ink;
    bool line_is_open = false;
  };

  void write(Channel& channel, std::string_view text) {
    if (text.empty()) return;
    channel.line_is_open = !text.ends_with('\n');
    if (view_ && channel.output.is_terminal()) {
      view_->append(text, channel.ink);
    } else {
      channel.output.write_text(text, channel.ink);
    }
  }

  void end_line(Channel& channel) {
    if (channel.line_is_open) write(channel, "\n");
  }

  Channel text_ = {Output::results(), Ink::kPlain};
  Channel reasoning_ = {Output::messages(), Ink::kDim};
  std::optional<LiveView> view_;
};

// Calls `on_turn` with each event, and with none whenever the live view may be due for a draw.
void follow(Generation& generation, const std::function<void(const Event*)>& on_turn) {
  while (true) {
    if (interrupted()) generation.cancel();
    if (!generation.ready(LiveView::kDrawInterval)) {
      on_turn(nullptr);
    } else if (const std::optional<Event> event = generation.next()) {
      on_turn(&*event);
    } else {
      return;
    }
  }
}

void print_figures(const Engine& engine, const Result& result) {
  const auto figure = std::bind_front(statistic, std::cref(result));
  const std::string& device = engine.info().device;  // Its details, in brackets, are left to `stretto info`.
  std::vector<std::string> notes = {device.substr(0, device.find(" (")),
                                    strformat("prompt {:.2f} s", figure("prompt_time"))};
  if (const auto method = result.stats.find("method"); method != result.stats.end()) {
    notes.push_back(std::get<std::string>(method->second));
  }
  if (figure("draft_n") > 0) {
    notes.push_back(strformat("{:.0f}% of drafts kept", 100 * figure("draft_n_accepted") / figure("draft_n")));
  }
  notes.push_back(strformat("seed {}", result.seed));
  if (result.finish_reason != FinishReason::kStop) {
    notes.push_back(strformat("ended by: {}", to_string(result.finish_reason)));
  }
  const std::string line =
      strformat("{:.0f} tokens, {:.2f} per pass, {:.1f} per second ({})\n", figure("generation_tokens"),
                figure("tokens_per_pass"), figure("generation_tps"), join(notes, ", "));
  Output::messages().write_text(line, Ink::kDim);
}

bool denoises(const ModelInfo& model) { return std::ranges::count(model.methods, "diffusion") > 0; }

}  // namespace

Result stream_reply(Engine& engine, Json request, const ViewSettings& view) {
  const bool live = view.live && Output::results().moves_cursor() && denoises(engine.info());
  if (live && !request.contains("diffusion_show_unmasking")) request.emplace("draft_frames", true);
  Generation generation = engine.submit(dump_json(request));
  // The engine checks mlx-vlm's name for the width, and leaves it to the front end.
  const Json& asked_width = request["diffusion_unmasking_width"];
  const int max_width = view.max_width == 0 && asked_width.is_number() ? asked_width.get<int>() : view.max_width;
  const InterruptScope interruptible;
  ReplyPrinter printer(live, max_width);
  try {
    follow(generation, [&](const Event* event) {
      if (event != nullptr) printer.print(*event);
      printer.refresh();
    });
  } catch (const Error&) {
    printer.finish();
    throw;
  }
  printer.finish();
  print_figures(engine, generation.result());
  return generation.result();
}

void print_reply_json(Engine& engine, const Json& request) {
  Generation generation = engine.submit(dump_json(request));
  const InterruptScope interruptible;
  follow(generation, [](const Event* /*event*/) {});
  Output::results().write_json_line(generation.result().json);
  print_figures(engine, generation.result());
}

}  // namespace stretto::cli
