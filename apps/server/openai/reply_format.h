// The parts of a reply in OpenAI's shapes.
#pragma once

#include <cstdint>
#include <string>

#include "server/openai/call.h"
#include "stretto/engine.h"

namespace stretto::server {

// `prefix` and 24 random letters and digits.
std::string make_id(std::string_view prefix);

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
};

Json format_usage(const Usage& usage);
Json format_stats(const Result& result);

// Writes one element of `choices`: whole, or in pieces that add up to the same.
class ChoiceFormat {
 public:
  ChoiceFormat(const Engine& engine, const Call& call, int index);

  Json whole(const Result& result);

  Json piece(const Event& event);  // Null if the client would learn nothing from it.
  Json last_piece(const Result& result);

 private:
  Json choice(const Reply& reply);
  Json message(const Reply& reply);
  Json chat_logprobs(const Reply& reply) const;
  Json text_logprobs(const Reply& reply);
  void finish(const Result& result, Json& choice) const;

  const Engine& engine_;
  Endpoint endpoint_;
  WireOptions shape_;
  int index_;
  std::string echo_;
  bool begun_ = false;
  bool frame_shown_ = false;
  int tool_calls_ = 0;
  int64_t characters_ = 0;  // In the tokens so far.
};

}  // namespace stretto::server
