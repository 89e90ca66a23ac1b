#include "engine/request/output_constraint.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "engine/request/option_value.h"

namespace stretto {
namespace {

using Answer = OutputConstraint::Answer;

const Json& any_object() {
  static const Json schema = {{"type", "object"}};
  return schema;
}

const Json* read_schema(const Json& format) {
  const Json& type = member(format, "type");
  if (format.is_null() || type == "text") return nullptr;
  if (type == "json_object") {
    if (format.size() > 1)
      reject_field("response_format", "response_format: json_object takes no other field; a schema needs json_schema");
    return &any_object();
  }
  if (type != "json_schema")
    reject_field("response_format", "response_format must be an object whose type is text, json_object or json_schema");
  const Json& schema = member(member(format, "json_schema"), "schema");
  if (schema.is_null()) reject_field("response_format", "response_format needs the schema in json_schema.schema");
  return &schema;
}

void read_answer(const PromptInput& input, OutputConstraint& constraint) {
  const auto hold = [&](Answer answer, const Json* definition, std::string_view field) {
    if (definition == nullptr) return;
    if (constraint.definition != nullptr) {
      reject_field(field, "{} cannot be combined with {}: a reply takes one constraint", field, constraint.field);
    }
    constraint = {answer, definition, std::string(field)};
  };
  hold(Answer::kSchema, read_schema(or_null(input.response_format)), "response_format");
  for (const AnswerRule& rule : input.answer_rules) hold(rule.answer, rule.definition.get(), rule.field);
}

struct ToolChoice {
  bool is_none = false;
  bool is_required = false;
  bool is_single = false;
  std::optional<std::vector<Json>> names;  // Of the tools that may be called, if not all may.
};

ToolChoice read_tool_choice(const Json& choice) {
  if (choice.is_null() || choice == "auto" || choice == "none" || choice == "required") {
    return {.is_none = choice == "none", .is_required = choice == "required"};
  }
  if (const Json& name = member(function_of(choice), "name"); name.is_string()) {
    return {.is_required = true, .is_single = true, .names = std::vector<Json>(1, name)};
  }
  const Json& allowed = choice.contains("allowed_tools") ? choice["allowed_tools"] : choice;
  const Json& mode = member(allowed, "mode");
  if (member(choice, "type") != "allowed_tools" || !member(allowed, "tools").is_array() ||
      (!mode.is_null() && mode != "auto" && mode != "required")) {
    reject_field("tool_choice",
                 R"(tool_choice must be auto, none, required, {{"type": "function", "function": {{"name": ...}}}} or )"
                 R"({{"type": "allowed_tools", "allowed_tools": {{"mode": "auto" or "required", "tools": [...]}}}})");
  }
  std::vector<Json> names;
  for (const Json& tool : allowed["tools"]) names.push_back(member(function_of(tool), "name"));
  return {.is_required = mode == "required", .names = std::move(names)};
}

OutputConstraint read_constraint(const PromptInput& input, const ToolChoice& choice) {
  OutputConstraint constraint;
  read_answer(input, constraint);
  constraint.several_calls = input.parallel_tool_calls && !choice.is_single;
  for (const Json& tool : or_null(input.tools)) {
    const Json& function = function_of(tool);
    const Json& name = member(function, "name");
    if (!name.is_string()) reject_field("tools", "tools: each function needs a name");
    constraint.tool_names.push_back(name);
    if (choice.is_none || (choice.names && std::ranges::count(*choice.names, name) == 0)) continue;
    constraint.tools.push_back(&function);
  }
  for (const Json& name : choice.names.value_or(std::vector<Json>())) {
    if (name.is_string() && std::ranges::count(constraint.tool_names, name.get<std::string>()) > 0) continue;
    reject_field("tool_choice", "tool_choice names {}, which is not in tools", dump_json(name).substr(0, 80));
  }
  if (choice.is_required && constraint.tools.empty()) reject_field("tool_choice", "tool_choice required needs tools");
  if (choice.is_required) constraint.answer = Answer::kNone;
  return constraint;
}

}  // namespace

const Json& function_of(const Json& tool) { return tool.contains("function") ? tool.at("function") : tool; }

std::optional<OutputConstraint> read_output_constraint(const PromptInput& input) {
  OutputConstraint constraint = read_constraint(input, read_tool_choice(or_null(input.tool_choice)));
  return constraint.is_free() ? std::nullopt : std::optional(std::move(constraint));
}

OutputConstraint constraint_in_syntax(const PromptInput& input, const ReplySyntax& syntax) {
  const ToolChoice choice = read_tool_choice(or_null(input.tool_choice));
  OutputConstraint constraint = read_constraint(input, choice);
  if (!input.tools) return constraint;
  const bool has_strict_tool =
      std::ranges::any_of(constraint.tools, [](const Json* tool) { return member(*tool, "strict") == true; });
  if (!syntax.has_tool_calls()) {
    if (choice.is_required || choice.names || has_strict_tool) {
      reject_field("tools",
                   "tools: calls cannot be enforced, since the syntax of this chat template's calls is not known");
    }
    constraint.tools.clear();
  } else if (constraint.answer == Answer::kAnything &&
             (has_strict_tool || choice.is_none || choice.names || syntax.form == CallForm::kGeneral)) {
    // A model that was not trained on its call syntax is always held to it.
    constraint.answer = Answer::kFreeText;
  }
  return constraint;
}

}  // namespace stretto
