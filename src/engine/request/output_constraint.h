// A request's `response_format` and `tool_choice`.
#pragma once

#include <optional>

#include "engine/request/prompt_input.h"
#include "grammar/reply_rules.h"

namespace stretto {

// Nothing if the reply is free.
std::optional<OutputConstraint> read_output_constraint(const PromptInput& input);

}  // namespace stretto
