// The inputs, and the options that shape a prompt or constrain a reply.

#include <algorithm>
#include <memory>
#include <utility>

#include "base/error.h"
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

using Answer = OutputConstraint::Answer;

// vLLM also takes a schema as JSON inside a string.
void hold_answer(Request& r, Answer answer, std::string_view field, JsonRef definition) {
  const OptionValue value(field, *definition, {}, 0);
  if (answer == Answer::kChoice) {
    const auto is_string = [](const Json& option) { return option.is_string(); };
    if (!definition->is_array() || definition->empty() ||
        !std::all_of(definition->begin(), definition->end(), is_string)) {
      value.refuse("a list of at least one string");
    }
  } else if (answer != Answer::kSchema) {
    value.string();
  } else if (definition->is_string()) {
    definition = reading_field(
        field, [&] { return std::make_shared<Json>(parse_json(value.string(), field, ErrorKind::kInvalidArgument)); });
  }
  r.input.answer_rules.push_back({answer, std::move(definition), field});
}

void set_structured_outputs(Request& r, Value v) {
  constexpr std::string_view kField = "structured_outputs";
  const JsonRef given = object(v);
  for (const auto& [key, value] : given->get_ref<const Json::object_t&>()) {
    // Objects never get keys that their schema does not list, and there is no other back end to fall back on.
    if (value.is_null() || value == false || key == "disable_additional_properties" || key == "disable_fallback")
      continue;
    if (key == "json_object" && value == true) {
      hold_answer(r, Answer::kSchema, kField, std::make_shared<Json>(Json{{"type", "object"}}));
    } else if (key == "json" || key == "regex" || key == "choice" || key == "grammar") {
      const Answer answer = key == "json"     ? Answer::kSchema
                            : key == "regex"  ? Answer::kRegex
                            : key == "choice" ? Answer::kChoice
                                              : Answer::kGrammar;
      hold_answer(r, answer, kField, {given, &value});
    } else {
      reject_field(kField, "structured_outputs has '{}'; expected json, json_object, regex, choice or grammar",
                   key.substr(0, 80));
    }
  }
}

void set_thinking_budget(Request& r, Value v) {
  r.input.thinking_budget = v.integer() < 0 ? std::nullopt : std::optional(v.integer());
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
   R"(auto, none, required, {"type": "function", "function": {"name": ...}}, or OpenAI's allowed_tools form.)",
   [](Request& r, Value v) { r.input.tool_choice = v.shared(); }},
  {"parallel_tool_calls", kBoolean, "true", {}, kAll, "Let a reply have more than one call.",
   [](Request& r, Value v) { r.input.parallel_tool_calls = v.boolean(); }},
  {"response_format", kJson, "text", {}, kAll,
   R"({"type": "json_object"}, or {"type": "json_schema", "json_schema": {"schema": ...}}.)",
   [](Request& r, Value v) { r.input.response_format = object(v); }},
  {"regex", kString, "", {}, kAll, "A regular expression that the whole answer matches.",
   [](Request& r, Value v) { hold_answer(r, Answer::kRegex, "regex", v.shared()); }},
  {"choice", kJson, "", {}, kAll, "A list of strings, of which the answer is one.",
   [](Request& r, Value v) { hold_answer(r, Answer::kChoice, "choice", v.shared()); }},
  {"grammar", kString, "", {}, kAll, "A grammar in GBNF that the answer follows.",
   [](Request& r, Value v) { hold_answer(r, Answer::kGrammar, "grammar", v.shared()); }},
  {"structured_outputs", kJson, "", {}, kAll,
   "vLLM's form of these: an object with one of json, json_object, regex, choice and grammar.", set_structured_outputs},
  {"min_tokens", kInteger, "0", kFromZero, kAll, "No stop token or stop string ends the reply within this many tokens.",
   [](Request& r, Value v) { r.input.min_tokens = v.integer(); }},
  {"thinking_budget", kInteger, "", {-1, kNoMax}, kAll,
   "The most tokens in a thought, which is then closed for the model; -1 is off.", set_thinking_budget},
  {"continue_final_message", kBoolean, "false", {}, kAll, "Go on from the end of the last message, and open no new turn.",
   [](Request& r, Value v) { r.input.continue_final_message = v.boolean(); }},
  {"trust_control_tokens", kBoolean, "false", {}, kAll,
   "Read control-token text in a user's or tool's message as control tokens, as transformers does.",
   [](Request& r, Value v) { r.input.trust_control_tokens = v.boolean(); }},
  {"add_special_tokens", kBoolean, "true", {}, kAll, "Let the tokenizer add its tokens, such as BOS, to a raw prompt.",
   [](Request& r, Value v) { r.input.add_special_tokens = v.boolean(); }},
  {"max_soft_tokens", kInteger, "the checkpoint's", {1, 16384}, kAll, "The most tokens that one image becomes.",
   [](Request& r, Value v) { r.input.max_image_cells = v.integer(); }},
};

constexpr Option kUnlisted[] = {
  // vLLM's names.
  {"guided_json", kJson, "", {}, kAll, "", [](Request& r, Value v) { hold_answer(r, Answer::kSchema, "guided_json", v.shared()); }},
  {"guided_regex", kString, "", {}, kAll, "", [](Request& r, Value v) { hold_answer(r, Answer::kRegex, "guided_regex", v.shared()); }},
  {"guided_choice", kJson, "", {}, kAll, "", [](Request& r, Value v) { hold_answer(r, Answer::kChoice, "guided_choice", v.shared()); }},
  {"guided_grammar", kString, "", {}, kAll, "", [](Request& r, Value v) { hold_answer(r, Answer::kGrammar, "guided_grammar", v.shared()); }},
  {"thinking_token_budget", kInteger, "", {-1, kNoMax}, kAll, "", set_thinking_budget},

  // Front ends have arguments of their own for these.
  {"messages", kJson, "", {}, kAll, "", [](Request& r, Value v) { r.input.messages = v.shared(); }},
  {"prompt", kString, "", {}, kAll, "", [](Request& r, Value v) { r.input.text = v.shared(); }},
  {"prompt_token_ids", kJson, "", {}, kAll, "", [](Request& r, Value v) { r.input.token_ids = v.shared(); }},
};
// clang-format on

}  // namespace

constinit const OptionGroup kPromptOptions{"Prompt", kPrompt, kUnlisted};

}  // namespace stretto
