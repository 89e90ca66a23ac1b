// What a protocol gives the driver (completion.h): a request in the engine's terms, and a way to write its reply.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "engine/engine_core.h"
#include "server/http/http.h"

namespace stretto::server {

inline constexpr int kMaxChoices = 128;  // `n` times the number of prompts.

// What reading a request and writing its reply need to know.
struct CallContext {
  const EngineCore& engine;
  std::string id;  // The reply's, which the log shows too.
  std::string_view model_name;
  int64_t created = 0;  // In Unix seconds.
  int max_choices = 1;
};

// A prompt counts once, however many choices it has.
struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;  // Known only once a choice has ended.
  int64_t completion_tokens = 0;
  int64_t reasoning_tokens = 0;
};

// How far the choices of a call have come. They are numbered prompt by prompt.
struct Outcome {
  Usage usage;
  std::vector<std::span<const int32_t>> prompts;
  std::vector<const Result*> results;  // Null for a choice that still runs.
};

// Server-sent events that are waiting to be sent.
struct EventStream {
  void add(const Json& data);
  void add_named(const Json& data);  // The event's name is the `type` of its data.

  std::string bytes;
};

// Writes one reply: either whole, or as a stream that adds up to the same.
class WireFormat {
 public:
  virtual ~WireFormat() = default;

  virtual Json whole(const Outcome& outcome) = 0;

  // A stream has these calls in this order, the middle two for each choice. `fail` may end it at any point.
  virtual void begin(const Outcome& /*outcome*/, EventStream& /*out*/) {}
  virtual void add(const Outcome& outcome, int choice, const Event& event, EventStream& out) = 0;
  virtual void end_choice(const Outcome& /*outcome*/, int /*choice*/, EventStream& /*out*/) {}
  virtual void end(const Outcome& outcome, EventStream& out) = 0;
  virtual void fail(const HttpError& error, EventStream& out) = 0;
};

struct Call {
  std::vector<Request> requests;  // One for each prompt.
  int choices_per_prompt = 1;
  bool stream = false;
  std::unique_ptr<WireFormat> format;
};

// `prefix` and 24 random letters and digits, which nobody can guess.
std::string make_id(std::string_view prefix);

Json format_stats(const Result& result);

inline Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace stretto::server
