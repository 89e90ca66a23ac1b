// /v1/chat/completions.

#include <array>
#include <utility>

#include "server/openai/choices_format.h"
#include "server/openai/openai.h"
#include "server/openai/shapes.h"
#include "server/wire/common_fields.h"

namespace stretto::server {
namespace {

const char* part_name(ReplyPart part) {
  return part == ReplyPart::kThought ? "reasoning" : part == ReplyPart::kToolCall ? "tool_call" : "content";
}

class ChatFormat final : public ChoicesFormat {
 public:
  ChatFormat(const CallContext& context, const ChoicesOptions& options)
      : ChoicesFormat(context, options, options.stream ? "chat.completion.chunk" : "chat.completion") {}

 private:
  void write_content(const Outcome& /*outcome*/, int choice, const Reply& reply, bool first, Json& out) override {
    out[options().stream ? "delta" : "message"] = message(choice, reply, first);
    out["logprobs"] = options().logprobs ? logprobs(reply) : Json();
  }

  Json message(int choice, const Reply& reply, bool first) {
    Json out = Json::object();
    if (first) {
      out = {{"role", "assistant"}, {"content", reply.tool_calls.empty() ? Json("") : Json()}, {"refusal", nullptr}};
    }
    if (!reply.text.empty()) out["content"] = reply.text;
    if (!reply.reasoning.empty()) out["reasoning_content"] = reply.reasoning;
    for (const ToolCall& call : reply.tool_calls) {
      Json entry = {{"id", make_id("call_")},
                    {"type", "function"},
                    {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
      if (options().stream) entry["index"] = calls_sent_[choice]++;
      out["tool_calls"].push_back(std::move(entry));
    }
    return out;
  }

  Json logprobs(const Reply& reply) const {
    Json out = {{"content", Json::array()}, {"refusal", nullptr}};
    for (const OutputToken& token : reply.tokens) {
      out["content"].emplace_back(format_token(engine(), token))["part"] = part_name(token.part);
    }
    return out;
  }

  std::array<int, kMaxChoices> calls_sent_{};
};

}  // namespace

Call read_chat_call(Fields fields, const CallContext& context) {
  ChoicesOptions options = read_choices_options(fields, context.max_choices);
  Json messages = fields.take("messages");
  if (!messages.is_array()) fields.refuse("messages", "is required, as a list");
  for (Json& message : messages) {
    // Some clients and routers use the shorter name, which most templates do not read.
    if (message.contains("reasoning")) message.emplace("reasoning_content", Json(message["reasoning"]));
  }
  if (fields.take_flag("echo")) fields.refuse("echo", "is supported only by /v1/completions");
  if (!fields.take_flag("add_generation_prompt", true)) add_template_variable(fields, "add_generation_prompt", false);
  read_effort(fields, "reasoning_effort", fields);

  Request request = read_request(context.engine, std::move(fields), "messages", std::move(messages));
  options.logprobs = request.logprobs;
  options.prompt_logprobs = request.settings.prompt_logprobs;
  return {
      {std::move(request)}, options.choices_per_prompt, options.stream, std::make_unique<ChatFormat>(context, options)};
}

}  // namespace stretto::server
