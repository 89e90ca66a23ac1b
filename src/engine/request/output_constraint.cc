#include "engine/request/output_constraint.h"

#include "base/error.h"
#include "base/json.h"
#include "engine/request/option_value.h"

namespace stretto {
namespace {

const Json* read_schema(const Json& format) {
  static const Json any_object = {{"type", "object"}};
  const Json& type = member(format, "type");
  if (format.is_null() || type == "text") return nullptr;
  if (type == "json_object") {
    if (format.size() > 1)
      reject_field("response_format", "response_format: json_object takes no other field; a schema needs json_schema");
    return &any_object;
  }
  if (type != "json_schema")
    reject_field("response_format", "response_format must be an object whose type is text, json_object or json_schema");
  const Json& schema = member(member(format, "json_schema"), "schema");
  if (schema.is_null()) reject_field("response_format", "response_format needs the schema in json_schema.schema");
  return &schema;
}

// A tool, or a choice of one, is a function or an object that wraps it.
const Json& function_of(const Json& tool) { return tool.contains("function") ? tool.at("function") : tool; }

}  // namespace

std::optional<OutputConstraint> read_output_constraint(const PromptInput& input) {
  const Json& choice = or_null(input.tool_choice);
  const Json& name = member(function_of(choice), "name");
  const bool must_call = choice == "required" || name.is_string();
  if (!must_call && !choice.is_null() && choice != "auto" && choice != "none") {
    reject_field("tool_choice",
                 R"(tool_choice must be auto, none, required or {{"type": "function", "function": {{"name": ...}}}})");
  }
  const Json* schema = read_schema(or_null(input.response_format));
  if (schema == nullptr && !must_call) return std::nullopt;

  OutputConstraint shape{.schema = must_call ? nullptr : schema, .several_calls = !name.is_string()};
  if (choice == "none") return shape;
  for (const Json& tool : or_null(input.tools)) {
    const Json& function = function_of(tool);
    if (!member(function, "name").is_string()) reject_field("tools", "tools: each function needs a name");
    if (!name.is_string() || function.at("name") == name) shape.tools.push_back(&function);
  }
  if (must_call && shape.tools.empty()) {
    if (name.is_string())
      reject_field("tool_choice", "tool_choice names '{}', which is not in tools",
                   name.get<std::string>().substr(0, 80));
    reject_field("tool_choice", "tool_choice required needs tools");
  }
  return shape;
}

}  // namespace stretto
