// The parts of a request that its prompt, and the shape of its reply, are made from.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "base/json_ref.h"
#include "grammar/reply_rules.h"

namespace stretto {

// A constraint on the answer, from an option other than `response_format`.
struct AnswerRule {
  OutputConstraint::Answer answer;
  JsonRef definition;
  std::string_view field;

  bool operator==(const AnswerRule&) const = default;
};

struct PromptInput {
  // Exactly one of these three is given.
  JsonRef messages;
  JsonRef text;
  JsonRef token_ids;

  JsonRef template_variables;
  std::optional<bool> enable_thinking;
  bool continue_final_message = false;
  bool trust_control_tokens = false;
  bool add_special_tokens = true;
  int max_image_cells = 0;

  JsonRef tools;
  JsonRef tool_choice;
  bool parallel_tool_calls = true;
  JsonRef response_format;
  std::vector<AnswerRule> answer_rules;  // More than one is refused.
  int min_tokens = 0;
  std::optional<int> thinking_budget;

  bool operator==(const PromptInput&) const = default;
};

}  // namespace stretto
