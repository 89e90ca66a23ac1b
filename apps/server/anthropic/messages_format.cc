// The reply of /v1/messages.

#include <string>
#include <utility>

#include "server/anthropic/anthropic.h"
#include "server/wire/sectioned_format.h"

namespace stretto::server {
namespace {

// Clients send a thought back only if it is signed. Nothing checks the signature here.
constexpr const char* kSignature = "stretto";

const char* anthropic_error_type(int status) {
  switch (status) {
    case 401: return "authentication_error";
    case 403: return "permission_error";
    case 404: return "not_found_error";
    case 413: return "request_too_large";
    case 429: return "rate_limit_error";
    case 503: return "overloaded_error";
    default: return status < 500 ? "invalid_request_error" : "api_error";
  }
}

// Here, unlike in OpenAI's usage, the input tokens leave out the cached ones.
Json format_message_usage(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"output_tokens", usage.completion_tokens},
          {"output_tokens_details", {{"thinking_tokens", usage.reasoning_tokens}}}};
}

class MessagesFormat final : public SectionedFormat {
 public:
  MessagesFormat(CallContext context, const MessagesOptions& options)
      : context_(std::move(context)), options_(options) {}

  void begin(const Outcome& outcome, EventStream& out) override {
    out.add_named({{"type", "message_start"}, {"message", message(outcome.usage)}});
  }

  void fail(const HttpError& error, EventStream& out) override { out.add_named(anthropic_error(error, context_.id)); }

 private:
  void open(Section section, EventStream& out) override { send_start(text_block(section, "", ""), out); }

  void append(Section section, const std::string& text, EventStream& out) override {
    if (section == Section::kAnswer) {
      send_delta("text_delta", "text", text, out);
    } else if (options_.shows_thought) {
      send_delta("thinking_delta", "thinking", text, out);
    }
  }

  void close(Section section, const std::string& text, bool /*cut_short*/, EventStream& out) override {
    if (section == Section::kThought) send_delta("signature_delta", "signature", kSignature, out);
    end_block(text_block(section, text, kSignature), out);
  }

  void add_call(const ToolCall& call, EventStream& out) override {
    Json block = {{"type", "tool_use"}, {"id", make_id("toolu_")}, {"name", call.name}, {"input", Json::object()}};
    send_start(block, out);
    send_delta("input_json_delta", "partial_json", call.arguments, out);
    block["input"] = parse_json(call.arguments, "a call's arguments");
    end_block(std::move(block), out);
  }

  Json finish(const Result& result, const Usage& usage, EventStream& out) override {
    const Json ending = {{"stop_reason", stop_reason(result)}, {"stop_sequence", text_or_null(result.stop_string)}};
    const Json extras = {{"seed", result.seed}, {"stats", format_stats(result)}};
    Json delta = {{"type", "message_delta"}, {"delta", ending}, {"usage", format_message_usage(usage)}};
    delta.update(extras);
    out.add_named(delta);
    out.add_named({{"type", "message_stop"}});

    Json whole = message(usage);
    whole.update(ending);
    whole.update(extras);
    return whole;
  }

  const char* stop_reason(const Result& result) const {
    if (result.finish_reason == FinishReason::kLength && std::ssize(result.reply.tokens) < options_.max_tokens) {
      return "model_context_window_exceeded";
    }
    if (result.finish_reason != FinishReason::kStop) return "max_tokens";
    if (!result.reply.tool_calls.empty()) return "tool_use";
    return result.stop_string.empty() ? "end_turn" : "stop_sequence";
  }

  Json message(const Usage& usage) const {
    return {{"id", context_.id},        {"type", "message"},
            {"role", "assistant"},      {"model", context_.model_name},
            {"content", content_},      {"stop_reason", nullptr},
            {"stop_sequence", nullptr}, {"usage", format_message_usage(usage)}};
  }

  Json text_block(Section section, const std::string& text, const char* signature) const {
    if (section == Section::kAnswer) return {{"type", "text"}, {"text", text}};
    return {{"type", "thinking"}, {"thinking", options_.shows_thought ? text : ""}, {"signature", signature}};
  }

  void send_start(const Json& block, EventStream& out) const {
    out.add_named({{"type", "content_block_start"}, {"index", content_.size()}, {"content_block", block}});
  }

  void send_delta(const char* type, const char* name, const std::string& text, EventStream& out) const {
    out.add_named(
        {{"type", "content_block_delta"}, {"index", content_.size()}, {"delta", {{"type", type}, {name, text}}}});
  }

  void end_block(Json block, EventStream& out) {
    out.add_named({{"type", "content_block_stop"}, {"index", content_.size()}});
    content_.push_back(std::move(block));
  }

  CallContext context_;
  MessagesOptions options_;
  Json content_ = Json::array();  // The finished blocks.
};

}  // namespace

std::unique_ptr<WireFormat> make_messages_format(const CallContext& context, const MessagesOptions& options) {
  return std::make_unique<MessagesFormat>(context, options);
}

Json anthropic_error(const HttpError& error, const std::string& request_id) {
  Json cause = {{"type", anthropic_error_type(error.status)}, {"message", error.what()}};
  if (!error.code.empty()) cause["details"] = {{"error_code", error.code}};
  return {{"type", "error"}, {"error", std::move(cause)}, {"request_id", request_id}};
}

}  // namespace stretto::server
