// The inputs, and the options that shape a prompt or constrain a reply.

#include "base/json.h"
#include "engine/request/option_table.h"

namespace stretto {
namespace {

using enum OptionType;
using Value = const OptionValue&;

JsonRef object(Value v) {
  if (!v.json().is_object()) v.refuse("an object");
  return v.shared();
}

// clang-format off
constexpr Option kPrompt[] = {
  {"enable_thinking", kBoolean, "the template's", {}, kAll, "Passed to the chat template.",
   [](Request& r, Value v) { r.input.enable_thinking = v.boolean(); }},
  {"chat_template_kwargs", kJson, "", {}, kAll, "Further variables for the chat template.",
   [](Request& r, Value v) { r.input.template_variables = object(v); }},
  {"tools", kJson, "", {}, kAll, "Functions that the model may call, in OpenAI's form.",
   [](Request& r, Value v) {
     if (!v.json().is_array()) v.refuse("a list");
     if (!v.json().empty()) r.input.tools = v.shared();
   }},
  {"tool_choice", kJson, "auto", {}, kAll,
   R"(auto, none to leave calls in the text, required, or {"type": "function", "function": {"name": ...}}.)",
   [](Request& r, Value v) {
     r.input.tool_choice = v.shared();
     r.input.parse_tool_calls = v.json() != "none";
   }},
  {"response_format", kJson, "text", {}, kAll,
   R"({"type": "json_object"}, or {"type": "json_schema", "json_schema": {"schema": ...}}.)",
   [](Request& r, Value v) { r.input.response_format = object(v); }},
  {"trust_control_tokens", kBoolean, "false", {}, kAll,
   "Read control-token text in a user's or tool's message as control tokens, as transformers does.",
   [](Request& r, Value v) { r.input.trust_control_tokens = v.boolean(); }},
  {"add_special_tokens", kBoolean, "true", {}, kAll, "Let the tokenizer add its tokens, such as BOS, to a raw prompt.",
   [](Request& r, Value v) { r.input.add_special_tokens = v.boolean(); }},
  {"max_soft_tokens", kInteger, "the checkpoint's", {1, 16384}, kAll, "The most tokens that one image becomes.",
   [](Request& r, Value v) { r.input.max_image_cells = v.integer(); }},
};

// Front ends have arguments of their own for these.
constexpr Option kInputs[] = {
  {"messages", kJson, "", {}, kAll, "", [](Request& r, Value v) { r.input.messages = v.shared(); }},
  {"prompt", kString, "", {}, kAll, "", [](Request& r, Value v) { r.input.text = v.shared(); }},
  {"prompt_token_ids", kJson, "", {}, kAll, "", [](Request& r, Value v) { r.input.token_ids = v.shared(); }},
};
// clang-format on

}  // namespace

constinit const OptionGroup kPromptOptions{"Prompt", kPrompt, kInputs};

}  // namespace stretto
