#include "server/openai/responses_format.h"

#include <ctime>
#include <string>
#include <utility>

#include "server/openai/shapes.h"
#include "server/wire/sectioned_format.h"

namespace stretto::server {
namespace {

Json format_response_usage(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens},
          {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
          {"output_tokens", usage.completion_tokens},
          {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
}

class ResponsesFormat final : public SectionedFormat {
 public:
  ResponsesFormat(CallContext context, ResponsesOptions options)
      : context_(std::move(context)), options_(std::move(options)) {}

  void begin(const Outcome& /*outcome*/, EventStream& out) override {
    const Json empty = response("in_progress");
    send("response.created", {{"response", empty}}, out);
    send("response.in_progress", {{"response", empty}}, out);
  }

  void fail(const HttpError& error, EventStream& out) override {
    // The event's type has its members at the top, but the Python client raises only for an object named `error`.
    Json event = openai_error(error);
    for (const char* name : {"code", "message", "param"}) event[name] = Json(event["error"][name]);
    send("error", event, out);
    Json failed = response("failed");
    failed["error"] = {{"code", "server_error"}, {"message", error.what()}};
    send("response.failed", {{"response", std::move(failed)}}, out);
  }

 private:
  void note_tokens(std::span<const OutputToken> tokens) override {
    if (!options_.logprobs) return;
    for (const OutputToken& token : tokens) {
      if (token.part == ReplyPart::kAnswer) logprobs_.push_back(format_token(context_.engine, token));
    }
  }

  void open(Section section, EventStream& out) override {
    item_id_ = make_id(section == Section::kThought ? "rs_" : "msg_");
    send_item("response.output_item.added", text_item(section, "in_progress"), out);
    send_in_part("response.content_part.added", {{"part", part(section, "", Json::array())}}, out);
  }

  void append(Section section, const std::string& text, EventStream& out) override {
    if (section == Section::kThought) {
      send_in_part("response.reasoning_text.delta", {{"delta", text}}, out);
      return;
    }
    const Json::array_t unsent(logprobs_.begin() + std::exchange(logprobs_sent_, std::ssize(logprobs_)),
                               logprobs_.end());
    send_in_part("response.output_text.delta", {{"delta", text}, {"logprobs", unsent}}, out);
  }

  void close(Section section, const std::string& text, bool cut_short, EventStream& out) override {
    if (section == Section::kThought) {
      send_in_part("response.reasoning_text.done", {{"text", text}}, out);
    } else {
      send_in_part("response.output_text.done", {{"text", text}, {"logprobs", logprobs_}}, out);
    }
    Json item = text_item(section, cut_short ? "incomplete" : "completed");
    item["content"].push_back(part(section, text, logprobs_));
    send_in_part("response.content_part.done", {{"part", item["content"][0]}}, out);
    end_item(std::move(item), out);
  }

  void add_call(const ToolCall& call, EventStream& out) override {
    item_id_ = make_id("fc_");
    Json item = {{"id", item_id_},          {"type", "function_call"},
                 {"status", "in_progress"}, {"call_id", make_id("call_")},
                 {"name", call.name},       {"arguments", ""}};
    send_item("response.output_item.added", item, out);
    send_in_item("response.function_call_arguments.delta", {{"delta", call.arguments}}, out);
    send_in_item("response.function_call_arguments.done", {{"name", call.name}, {"arguments", call.arguments}}, out);
    item["status"] = "completed";
    item["arguments"] = call.arguments;
    end_item(std::move(item), out);
  }

  Json finish(const Result& result, const Usage& usage, EventStream& out) override {
    const bool complete = result.finish_reason == FinishReason::kStop;
    Json whole = response(complete ? "completed" : "incomplete");
    if (complete) {
      whole["completed_at"] = std::time(nullptr);
    } else {
      whole["incomplete_details"] = {{"reason", "max_output_tokens"}};
    }
    whole["usage"] = format_response_usage(usage);
    whole["seed"] = result.seed;
    whole["stats"] = format_stats(result);
    if (options_.keep) options_.keep(output_);
    send(complete ? "response.completed" : "response.incomplete", {{"response", whole}}, out);
    return whole;
  }

  Json response(const char* status) const {
    Json out = {{"id", context_.id},
                {"object", "response"},
                {"created_at", context_.created},
                {"completed_at", nullptr},
                {"status", status},
                {"model", context_.model_name},
                {"error", nullptr},
                {"incomplete_details", nullptr},
                {"usage", nullptr}};
    out.update(options_.settings);
    out["output"] = output_;
    return out;
  }

  Json text_item(Section section, const char* status) const {
    Json item = {
        {"id", item_id_}, {"type", section == Section::kThought ? "reasoning" : "message"}, {"status", status}};
    if (section == Section::kThought) {
      item["summary"] = Json::array();
    } else {
      item["role"] = "assistant";
    }
    item["content"] = Json::array();
    return item;
  }

  static Json part(Section section, const std::string& text, const Json& logprobs) {
    if (section == Section::kThought) return {{"type", "reasoning_text"}, {"text", text}};
    return {{"type", "output_text"}, {"text", text}, {"annotations", Json::array()}, {"logprobs", logprobs}};
  }

  void end_item(Json item, EventStream& out) {
    send_item("response.output_item.done", item, out);
    output_.push_back(std::move(item));
  }

  void send(const char* type, const Json& members, EventStream& out) {
    Json event = {{"type", type}, {"sequence_number", events_sent_++}};
    event.update(members);
    out.add_named(event);
  }

  void send_item(const char* type, const Json& item, EventStream& out) {
    send(type, {{"output_index", output_.size()}, {"item", item}}, out);
  }

  void send_in_item(const char* type, Json members, EventStream& out) {
    members["item_id"] = item_id_;
    members["output_index"] = output_.size();
    send(type, members, out);
  }

  void send_in_part(const char* type, Json members, EventStream& out) {
    members["content_index"] = 0;
    send_in_item(type, std::move(members), out);
  }

  CallContext context_;
  ResponsesOptions options_;
  Json output_ = Json::array();  // The finished items.
  std::string item_id_;          // Of the open one.
  Json::array_t logprobs_;       // Of the answer's tokens.
  std::ptrdiff_t logprobs_sent_ = 0;
  int64_t events_sent_ = 0;
};

}  // namespace

std::unique_ptr<WireFormat> make_responses_format(const CallContext& context, ResponsesOptions options) {
  return std::make_unique<ResponsesFormat>(context, std::move(options));
}

}  // namespace stretto::server
