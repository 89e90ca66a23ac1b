#include "server/wire/sectioned_format.h"

#include <utility>

namespace stretto::server {

Json SectionedFormat::whole(const Outcome& outcome) {
  EventStream unsent;
  add_reply(outcome.results.front()->reply, unsent);
  return complete(outcome, unsent);
}

void SectionedFormat::add(const Outcome& /*outcome*/, int /*choice*/, const Event& event, EventStream& out) {
  add_reply(event.added, out);
}

void SectionedFormat::end(const Outcome& outcome, EventStream& out) { complete(outcome, out); }

void SectionedFormat::add_reply(const Reply& reply, EventStream& out) {
  note_tokens(reply.tokens);
  add_text(Section::kThought, reply.reasoning, out);
  add_text(Section::kAnswer, reply.text, out);
}

void SectionedFormat::add_text(Section section, const std::string& text, EventStream& out) {
  if (text.empty()) return;
  if (open_ != section) {
    if (open_) close(*open_, std::exchange(text_, {}), /*cut_short=*/false, out);
    open(section, out);
    open_ = section;
  }
  text_ += text;
  append(section, text, out);
}

Json SectionedFormat::complete(const Outcome& outcome, EventStream& out) {
  const Result& result = *outcome.results.front();
  if (open_) close(*open_, text_, result.finish_reason != FinishReason::kStop, out);
  for (const ToolCall& call : result.reply.tool_calls) add_call(call, out);
  return finish(result, outcome.usage, out);
}

}  // namespace stretto::server
