// What /v1/chat/completions and /v1/completions share: a reply is a list of choices, and a stream is a series of them.
#pragma once

#include <array>
#include <optional>

#include "server/wire/fields.h"
#include "server/wire/wire_format.h"

namespace stretto::server {

// How the client wants its reply.
struct ChoicesOptions {
  int choices_per_prompt = 1;
  bool stream = false;
  bool final_usage = false;
  bool running_usage = false;
  bool token_ids = false;

  // These two are known once the engine has read the request, and applied its defaults.
  bool logprobs = false;
  std::optional<int> prompt_logprobs;
};

// Takes out or renames the fields that the two routes share.
ChoicesOptions read_choices_options(Fields& fields, int max_choices);

class ChoicesFormat : public WireFormat {
 public:
  Json whole(const Outcome& outcome) final;
  void add(const Outcome& outcome, int choice, const Event& event, EventStream& out) override;
  void end_choice(const Outcome& outcome, int choice, EventStream& out) override;
  void end(const Outcome& outcome, EventStream& out) final;
  void fail(const HttpError& error, EventStream& out) final;

 protected:
  // `object` names the kind of reply.
  ChoicesFormat(CallContext context, const ChoicesOptions& options, const char* object);

  // Adds the text and the `logprobs` of a choice's reply, or of the next piece of it. `first` marks its beginning.
  virtual void write_content(const Outcome& outcome, int choice, const Reply& reply, bool first, Json& out) = 0;

  // Sends the last chunk of a choice, with what is left of its reply.
  void send_last(const Outcome& outcome, int choice, const Reply& rest, EventStream& out);

  const EngineCore& engine() const { return context_.engine; }
  const ChoicesOptions& options() const { return options_; }

 private:
  struct Progress {
    bool begun = false;
    bool shows_frame = false;
  };

  Json piece(const Outcome& outcome, int choice, const Reply& reply);
  Json last_piece(const Outcome& outcome, int choice, const Reply& reply);
  Json envelope(Json::array_t choices) const;
  Json chunk(const Outcome& outcome, Json piece) const;

  CallContext context_;
  ChoicesOptions options_;
  const char* object_;
  std::array<Progress, kMaxChoices> progress_{};
};

}  // namespace stretto::server
