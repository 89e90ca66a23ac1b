#include "engine/request/general_tools.h"

#include <string>
#include <utility>

#include "base/format.h"
#include "base/json.h"
#include "engine/request/messages.h"
#include "engine/request/option_value.h"
#include "engine/request/output_constraint.h"

namespace stretto {
namespace {

// On one line, with a space after each comma and colon, as models have mostly seen JSON.
std::string spaced_json(const Json& value) {
  if (!value.is_structured()) return dump_json(value);
  std::string members;
  for (auto item = value.begin(); item != value.end(); ++item) {
    members +=
        (members.empty() ? "" : ", ") + (value.is_object() ? dump_json(item.key()) + ": " : "") + spaced_json(*item);
  }
  return value.is_object() ? '{' + members + '}' : '[' + members + ']';
}

std::string describe(const Json& tools) {
  Json listed = Json::array();
  for (const Json& tool : tools) {
    Json function = function_of(tool);
    if (function.is_object()) function.erase("strict");
    listed.push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  return strformat(
      "You can call functions to get what you need for an answer. You have access to the following tools:\n"
      "<tools>{}</tools>\n\n"
      "To call tools, your reply MUST have exactly this format, with no other text:\n"
      R"(<tool_call>[{{"name": "function_name", "arguments": {{"argument1": "value1"}}}}]</tool_call>)",
      spaced_json(listed));
}

std::string spell_calls(const Json& calls) {
  Json listed = Json::array();
  for (const Json& call : calls) {
    listed.push_back(
        {{"name", member(function_of(call), "name")}, {"arguments", member(function_of(call), "arguments")}});
  }
  return "<tool_call>" + spaced_json(listed) + "</tool_call>";
}

}  // namespace

Json write_tools_as_text(Json messages, const Json& tools) {
  Json written = Json::array();
  bool after_result = false;
  for (Json& message : messages) {
    if (message.contains("tool_calls")) {
      append_content(message["content"], spell_calls(message["tool_calls"]));
      message.erase("tool_calls");
    }
    const bool is_result = message["role"] == "tool";
    const bool is_last_result = is_result && (&message == &messages.back() || (&message)[1]["role"] != "tool");
    if (is_result) {
      if (!after_result) written.push_back({{"role", "user"}, {"content", "The tools returned:"}});
      append_content(written.back()["content"], message["content"]);
    } else {
      written.push_back(std::move(message));
    }
    after_result = is_result;
    if (is_last_result) {
      append_content(written.back()["content"], "Use this to answer my question in plain words.");
    }
  }
  if (tools.is_null()) return written;
  if (written[0]["role"] != "system" && written[0]["role"] != "developer") {
    written.insert(written.begin(), Json{{"role", "system"}, {"content", ""}});
  }
  append_content(written[0]["content"], describe(tools));
  return written;
}

}  // namespace stretto
