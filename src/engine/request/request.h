// A request as it travels through the engine. It is read once, through the option table.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "decode/settings.h"
#include "engine/request/prompt_input.h"

namespace stretto {

// What the options need to know of the loaded model.
struct ServedModel {
  const Target& target;
  const DraftModel* draft_model;          // May be null.
  int max_tokens = 0;                     // If positive, what a request's `max_tokens` of 0 stands for.
  std::vector<std::string> stop_strings;  // The checkpoint's, which count besides a request's own.
};

struct Request {
  const ServedModel* model = nullptr;
  JsonRef id;
  PromptInput input;
  CanvasInput canvas;
  Settings settings;

  // The method as it was asked for; see Method. Reading resolves these into `settings.method`.
  std::string_view mode;  // Empty is the family's default.
  std::string_view variant;
  DraftChoice draft;

  // More choices that reading resolves into the settings.
  std::optional<uint64_t> seed;
  std::optional<int> max_tokens;
  bool ignore_eos = false;
  std::vector<Token> extra_stop_tokens;
  uint64_t cache_salt = 0;

  // For the reply.
  std::vector<std::string> stop;
  bool skip_special_tokens = true;
  bool logprobs = false;

  bool operator==(const Request&) const = default;
};

}  // namespace stretto
