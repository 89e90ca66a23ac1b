// The base of the protocols whose reply is a list of sections: the thought, the answer and each tool call. OpenAI's
// Responses API calls them output items, and Anthropic's API content blocks.
#pragma once

#include <optional>
#include <string>

#include "server/wire/wire_format.h"

namespace stretto::server {

// A whole reply is written as a stream of one event, so the two cannot differ. There is one choice.
class SectionedFormat : public WireFormat {
 public:
  Json whole(const Outcome& outcome) final;
  void add(const Outcome& outcome, int choice, const Event& event, EventStream& out) final;
  void end(const Outcome& outcome, EventStream& out) final;

 protected:
  enum class Section { kThought, kAnswer };

  // Comes before the text of these tokens.
  virtual void note_tokens(std::span<const OutputToken> /*tokens*/) {}

  // One section is open at a time. `close` gets all its text, and whether the reply was cut short in it.
  virtual void open(Section section, EventStream& out) = 0;
  virtual void append(Section section, const std::string& text, EventStream& out) = 0;
  virtual void close(Section section, const std::string& text, bool cut_short, EventStream& out) = 0;

  // The calls come after all the text, so that the sections do not depend on how the events were merged.
  virtual void add_call(const ToolCall& call, EventStream& out) = 0;

  // Writes the last events, and returns the whole reply.
  virtual Json finish(const Result& result, const Usage& usage, EventStream& out) = 0;

 private:
  void add_reply(const Reply& reply, EventStream& out);
  void add_text(Section section, const std::string& text, EventStream& out);
  Json complete(const Outcome& outcome, EventStream& out);

  std::optional<Section> open_;
  std::string text_;  // Of the open section.
};

}  // namespace stretto::server
