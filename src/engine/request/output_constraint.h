// What a request allows its reply to be: `response_format` and its like, `tools` and `tool_choice`.
#pragma once

#include "engine/request/prompt_input.h"
#include "grammar/reply_rules.h"

namespace stretto {

// A tool, a call or a choice of one is a function, or an object that wraps it.
const Json& function_of(const Json& tool);

// Without a `syntax`, it only checks the options.
OutputConstraint read_output_constraint(const PromptInput& input, const ReplySyntax* syntax = nullptr);

}  // namespace stretto
