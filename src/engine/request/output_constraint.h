// What a request allows its reply to be: `response_format` and its like, `tools` and `tool_choice`.
#pragma once

#include <optional>

#include "engine/request/prompt_input.h"
#include "grammar/reply_rules.h"

namespace stretto {

// A tool, a call or a choice of one is a function, or an object that wraps it.
const Json& function_of(const Json& tool);

// Checks the options, and returns the constraint that they put on any model. Nothing if the answer may be free text.
std::optional<OutputConstraint> read_output_constraint(const PromptInput& input);

// The same for a model that has this syntax, where the calls within free text may be held too.
OutputConstraint constraint_in_syntax(const PromptInput& input, const ReplySyntax& syntax);

}  // namespace stretto
