// The request of /v1/messages, where a message is a list of content blocks.

#include <climits>
#include <string>
#include <utility>
#include <vector>

#include "base/format.h"
#include "server/anthropic/anthropic.h"
#include "server/wire/common_fields.h"
#include "server/wire/conversation.h"

namespace stretto::server {
namespace {

constexpr MissingFeature kMissingFromMessages[] = {
    {"container"},
    {"mcp_servers", "[]", "give their tools in tools"},
    {"draft_frames", "false", "use /v1/chat/completions"},
    {"logprobs", "false", "use /v1/chat/completions"},
    {"top_logprobs", "0", "use /v1/chat/completions"},
    {"prompt_logprobs", "", "use /v1/chat/completions"},
};

// A string stands for one text block.
std::vector<Fields> take_blocks(Fields& owner, const char* name) {
  if (owner.peek(name).is_string()) owner.set(name, Json::array({text_part(owner.take_string(name))}));
  return owner.take_objects(name);
}

Json read_image(Fields source) {
  if (source.take_choice("type", {"base64", "url"}) == "url") return image_part(source.take_string("url"));
  const std::string media_type = source.take_string("media_type");
  return image_part(strformat("data:{};base64,{}", media_type, source.take_string("data")));
}

Json read_document(Fields& block) {
  Fields source = block.take_object("source");
  source.take_choice("type", {"text"});
  std::string text;
  for (const char* heading : {"title", "context"}) {
    if (block.has(heading)) text += block.take_string(heading) + "\n";
  }
  return text_part(text + source.take_string("data"));
}

Json read_part(const std::string& type, Fields& block) {
  if (type == "image") return read_image(block.take_object("source"));
  return type == "document" ? read_document(block) : text_part(block.take_string("text"));
}

void add_tool_result(Fields& block, Conversation& conversation) {
  Parts parts;
  // Chat templates have no flag for a failure, so the model is told in words.
  if (block.take_flag("is_error")) parts.push_back(text_part("Error:"));
  for (Fields& inner : take_blocks(block, "content")) {
    parts.push_back(read_part(inner.take_choice("type", {"text", "image", "document"}), inner));
  }
  conversation.add_result(block.take_string("tool_use_id"), std::move(parts));
}

void add_user_block(Fields& block, Conversation& conversation) {
  const std::string type = block.take_choice("type", {"text", "image", "document", "tool_result"});
  if (type == "tool_result") {
    add_tool_result(block, conversation);
  } else {
    conversation.add_part("user", read_part(type, block));
  }
}

// A redacted thought is one that only Anthropic can read, so it is passed over.
void add_assistant_block(Fields& block, Conversation& conversation) {
  const std::string type = block.take_choice("type", {"text", "thinking", "redacted_thinking", "tool_use"});
  if (type == "text") {
    std::string text = block.take_string("text");
    if (!text.empty()) conversation.add_part("assistant", text_part(std::move(text)));
  } else if (type == "thinking") {
    conversation.add_thought(block.take_string("thinking"));
  } else if (type == "tool_use") {
    const std::string id = block.take_string("id");
    const std::string name = block.take_string("name");
    conversation.add_call(id, name, block.has("input") ? block.take("input") : Json::object());
  }
}

void add_system_block(Fields& block, Conversation& conversation) {
  block.take_choice("type", {"text"});
  std::string text = block.take_string("text");
  // Claude Code begins with a note for Anthropic's accounts. It changes with every request, so no prefix would be
  // reused.
  if (text.empty() || text.starts_with("x-anthropic-billing-header:")) return;
  conversation.add_part("system", text_part(std::move(text)));
}

Conversation take_conversation(Fields& fields) {
  if (fields.peek("messages").empty()) fields.refuse("messages", "is required, as a list of at least one message");
  Conversation conversation;
  for (Fields& block : take_blocks(fields, "system")) add_system_block(block, conversation);
  for (Fields& message : fields.take_objects("messages")) {
    const std::string role = message.take_choice("role", {"user", "assistant", "system"});
    const auto add = role == "user" ? add_user_block : role == "system" ? add_system_block : add_assistant_block;
    for (Fields& block : take_blocks(message, "content")) add(block, conversation);
  }
  return conversation;
}

void read_message_tools(Fields& fields) {
  Json tools = Json::array();
  for (Fields& tool : fields.take_objects("tools")) {
    tool.take_choice("type", {"custom"}, "custom");  // The other types are Anthropic's own tools.
    tools.push_back(function_tool(tool, "input_schema"));
  }
  if (!tools.empty()) fields.set("tools", std::move(tools));

  Fields choice = fields.take_object("tool_choice");
  if (choice.empty()) return;
  const std::string type = choice.take_choice("type", {"auto", "any", "tool", "none"});
  fields.set("tool_choice",
             type == "tool" ? named_function(choice.take_string("name")) : Json(type == "any" ? "required" : type));
  if (choice.take_flag("disable_parallel_tool_use")) fields.set("parallel_tool_calls", false);
  choice.check_all_taken();
}

// Returns whether the thought is to be shown.
bool read_thinking(Fields& fields) {
  Fields thinking = fields.take_object("thinking");
  if (thinking.empty()) return true;
  set_thinking(fields, thinking.take_choice("type", {"enabled", "adaptive", "disabled"}) != "disabled");
  if (const auto budget = thinking.take_count("budget_tokens", 0, INT_MAX)) fields.set("thinking_budget", *budget);
  const bool shown = thinking.take_choice("display", {"summarized", "omitted"}, "summarized") != "omitted";
  thinking.check_all_taken();
  return shown;
}

void read_output_config(Fields& fields) {
  Fields config = fields.take_object("output_config");
  // Here the effort is that of the whole reply, and does not turn thinking on.
  if (config.has("effort")) {
    add_template_variable(fields, "reasoning_effort",
                          config.take_choice("effort", {"low", "medium", "high", "xhigh", "max"}));
  }
  Fields format = config.has("format") ? config.take_object("format") : fields.take_object("output_format");
  config.check_all_taken();
  if (format.empty()) return;
  format.take_choice("type", {"json_schema"});
  if (!format.has("schema")) format.refuse("schema", "is required");
  fields.set("response_format", {{"type", "json_schema"}, {"json_schema", {{"schema", format.take("schema")}}}});
  format.check_all_taken();
}

// The server never edits a conversation, so it takes only the edit that keeps everything.
void check_context_edits(Fields& fields) {
  Fields management = fields.take_object("context_management");
  for (Fields& edit : management.take_objects("edits")) {
    if (!edit.take_string("type").starts_with("clear_thinking") || edit.peek("keep") != "all") {
      fields.refuse("context_management", "is not supported unless it keeps everything");
    }
  }
}

}  // namespace

Call read_messages_call(Fields fields, const CallContext& context) {
  fields.drop({"diagnostics", "inference_geo", "speed", "user_profile_id", "workspace_id"});
  fields.drop_neutral(kMissingFromMessages);
  check_context_edits(fields);
  if (fields.has("thread")) {
    // At this code, Anthropic's tool runner sends the request again without its thread.
    throw HttpError(400, "thread is not supported; send the whole conversation", "thread",
                    "thread_unsupported_request");
  }
  const bool stream = fields.take_flag("stream");
  fields.rename("stop_sequences", "stop");
  read_message_tools(fields);
  read_output_config(fields);
  const bool shows_thought = read_thinking(fields);
  Conversation conversation = take_conversation(fields);
  if (conversation.ends_with_answer()) fields.set_default("continue_final_message", true);

  Request request = read_request(context.engine, std::move(fields), "messages", std::move(conversation).release());
  const MessagesOptions options{request.settings.max_tokens, shows_thought};
  return {.requests = {std::move(request)}, .stream = stream, .format = make_messages_format(context, options)};
}

}  // namespace stretto::server
