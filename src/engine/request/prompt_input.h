// The parts of a request that its prompt, and the shape of its reply, are made from.
#pragma once

#include <optional>

#include "base/json_ref.h"

namespace stretto {

struct PromptInput {
  // Exactly one of these three is given.
  JsonRef messages;
  JsonRef text;
  JsonRef token_ids;

  JsonRef template_variables;
  std::optional<bool> enable_thinking;
  bool trust_control_tokens = false;
  bool add_special_tokens = true;
  int max_image_cells = 0;

  JsonRef tools;
  JsonRef tool_choice;
  JsonRef response_format;
  bool parse_tool_calls = true;

  bool operator==(const PromptInput&) const = default;
};

}  // namespace stretto
