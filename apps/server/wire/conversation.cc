#include "server/wire/conversation.h"

#include <utility>

namespace stretto::server {
namespace {

// Some templates write a lone part differently from a string, and the same text should give the same prompt.
Json simplest(Parts content) {
  if (content.empty()) return "";
  if (content.size() == 1 && content[0].contains("text")) return std::move(content[0]["text"]);
  return content;
}

}  // namespace

Json text_part(std::string text) { return {{"type", "text"}, {"text", std::move(text)}}; }
Json image_part(std::string url) { return {{"type", "image_url"}, {"image_url", {{"url", std::move(url)}}}}; }

Json function_tool(Fields& tool, const char* schema_name) {
  Json function = {{"name", tool.take_string("name")}};
  if (tool.has("description")) function["description"] = tool.take_string("description");
  const Json no_arguments = {{"type", "object"}, {"properties", Json::object()}};
  function["parameters"] = tool.has(schema_name) ? tool.take(schema_name) : no_arguments;
  if (tool.take_flag("strict")) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

Json named_function(const std::string& name) { return {{"type", "function"}, {"function", {{"name", name}}}}; }

void Conversation::add_message(std::string role, Parts content) {
  messages_.push_back({.role = std::move(role), .content = std::move(content)});
}

void Conversation::add_part(const std::string& role, Json part) { last_of(role).content.push_back(std::move(part)); }

void Conversation::add_thought(const std::string& text) {
  if (!text.empty()) last_of("assistant").thought += text;
}

void Conversation::add_call(const std::string& id, const std::string& name, Json arguments) {
  Json function = {{"name", name}, {"arguments", std::move(arguments)}};
  last_of("assistant").calls.push_back({{"id", id}, {"type", "function"}, {"function", std::move(function)}});
}

void Conversation::add_result(std::string call_id, Parts content) {
  messages_.push_back({.role = "tool", .content = std::move(content), .call_id = std::move(call_id)});
}

bool Conversation::ends_with_answer() const {
  if (messages_.empty()) return false;
  const Message& last = messages_.back();
  return last.role == "assistant" && !last.content.empty() && last.calls.empty();
}

Json Conversation::release() && {
  Json messages = Json::array();
  for (Message& message : messages_) {
    Json& out = messages.emplace_back(Json{{"role", message.role}});
    if (message.role == "tool") out["tool_call_id"] = message.call_id;
    if (!message.thought.empty()) out["reasoning_content"] = std::move(message.thought);
    if (!message.calls.empty()) out["tool_calls"] = std::move(message.calls);
    out["content"] = simplest(std::move(message.content));
  }
  return messages;
}

Conversation::Message& Conversation::last_of(const std::string& role) {
  if (messages_.empty() || messages_.back().role != role) messages_.push_back({.role = role});
  return messages_.back();
}

}  // namespace stretto::server
