// From the body of an OpenAI request to the engine's requests. Fields that are not OpenAI's pass through, and the
// engine checks them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "base/json.h"
#include "server/responses.h"

namespace stretto::server {

inline constexpr int kMaxChoices = 128;  // `n` times the number of prompts.

enum class Endpoint { kChat, kText };

// How the client wants its reply.
struct WireOptions {
  bool stream = false;
  bool final_usage = false;
  bool running_usage = false;
  bool logprobs = false;
  bool token_ids = false;
  bool draft_frames = false;
  bool echo = false;
  bool single_tool_call = false;
};

// Parses an object, and drops the nulls that stand for an unset field.
Json parse_body(std::string_view body);

// The constructor throws HttpError for a field that cannot be honoured.
class Call {
 public:
  // `defaults` is the engine's request_defaults.
  Call(Endpoint endpoint, Json fields, const Json& defaults, int max_choices);

  Endpoint endpoint() const { return endpoint_; }
  const WireOptions& shape() const { return shape_; }

  // Choices are numbered prompt by prompt.
  int choices_per_prompt() const { return choices_per_prompt_; }
  int choices() const { return choices_per_prompt_ * static_cast<int>(prompts_.size()); }

  // Messages, text or token ids.
  const Json& prompt(int choice) const { return prompts_[choice / choices_per_prompt_]; }

  std::string engine_request(int choice) const;

  // Adds the field at fault to the engine's refusal of a request.
  HttpError explain(HttpError error) const;

 private:
  std::optional<Json> take(const char* name);
  bool take_flag(const char* name, bool fallback = false);
  std::optional<int> take_count(const char* name, int least, int most);

  void drop_inert_fields();
  void read_stream_options();
  void read_chat_fields();
  void read_text_fields();
  void read_prompts();
  void add_template_variable(const char* name, Json value);
  void apply_defaults(const Json& defaults);
  void read_seed();

  Endpoint endpoint_;
  Json options_;  // What the engine takes as it is.
  Json::array_t prompts_;
  int choices_per_prompt_ = 1;
  std::optional<uint64_t> first_seed_;
  WireOptions shape_;
};

}  // namespace stretto::server
