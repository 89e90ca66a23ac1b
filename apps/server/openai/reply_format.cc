#include "server/openai/reply_format.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/format.h"

namespace stretto::server {
namespace {

// JSON has no infinity; this is what OpenAI writes for an impossible token.
constexpr float kLowestLogprob = -9999;

float finite(float logprob) { return std::isfinite(logprob) ? logprob : kLowestLogprob; }

bool is_utf8(const Json& text) { return text.dump(-1, ' ', false, Json::error_handler_t::ignore) == dump_json(text); }

// A token that is not whole characters is spelt out, so that two such alternatives stay apart.
std::string token_text(std::string_view bytes) {
  if (is_utf8(bytes)) return std::string(bytes);
  std::string text = "bytes:";
  for (const unsigned char byte : bytes) text += strformat("\\x{:02x}", byte);
  return text;
}

Json chat_token(std::string_view bytes, float logprob) {
  return {{"token", token_text(bytes)},
          {"logprob", finite(logprob)},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

Json format_frame(const DraftFrame& frame) {
  Json spans = Json::array();
  for (const DraftSpan& span : frame.spans) {
    spans.push_back({{"text", span.text}, {"tokens", span.tokens}, {"settled", span.settled}});
  }
  return {{"step", frame.step}, {"total_steps", frame.total_steps}, {"spans", std::move(spans)}};
}

}  // namespace

std::string make_id(std::string_view prefix) {
  constexpr std::string_view kLetters = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  std::random_device random;
  std::string id(prefix);
  for (int word = 0; word < 6; ++word) {
    for (size_t bits = random(), i = 0; i < 4; ++i, bits /= kLetters.size()) id += kLetters[bits % kLetters.size()];
  }
  return id;
}

Json format_usage(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt_tokens},
          {"completion_tokens", usage.completion_tokens},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
          {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}}};
}

Json format_stats(const Result& result) {
  Json stats = Json::object();
  for (const auto& [name, statistic] : result.stats) {
    stats[name] = std::visit([](const auto& value) { return Json(value); }, statistic);
  }
  return stats;
}

ChoiceFormat::ChoiceFormat(const Engine& engine, const Call& call, int index)
    : engine_(engine), endpoint_(call.endpoint()), shape_(call.shape()), index_(index) {
  if (!shape_.echo) return;
  const Json& prompt = call.prompt(index);
  echo_ = prompt.is_string() ? prompt.get<std::string>() : engine.detokenize(prompt.get<std::vector<int32_t>>());
}

Json ChoiceFormat::whole(const Result& result) {
  Json out = choice(result.reply);
  finish(result, out);
  return out;
}

Json ChoiceFormat::piece(const Event& event) {
  const Reply& added = event.added;
  const bool shows_tokens = shape_.logprobs || shape_.token_ids || shape_.running_usage;
  const bool has_news = !added.text.empty() || !added.reasoning.empty() || !added.tool_calls.empty() ||
                        (shows_tokens && !added.tokens.empty()) || event.frame || frame_shown_;
  if (!has_news) return nullptr;
  Json out = choice(added);
  frame_shown_ = event.frame.has_value();
  if (event.frame) out["draft_frame"] = format_frame(*event.frame);
  return out;
}

Json ChoiceFormat::last_piece(const Result& result) {
  Json out = choice({});
  finish(result, out);
  return out;
}

Json ChoiceFormat::choice(const Reply& reply) {
  const bool is_chat = endpoint_ == Endpoint::kChat;
  Json out = {{"index", index_}};
  if (is_chat) {
    out[shape_.stream ? "delta" : "message"] = message(reply);
  } else {
    out["text"] = begun_ ? reply.text : echo_ + reply.text;
  }
  begun_ = true;
  out["logprobs"] = !shape_.logprobs ? Json() : is_chat ? chat_logprobs(reply) : text_logprobs(reply);
  out["finish_reason"] = nullptr;
  if (shape_.token_ids) {
    Json& ids = out["token_ids"] = Json::array();
    for (const OutputToken& token : reply.tokens) ids.push_back(token.id);
  }
  return out;
}

Json ChoiceFormat::message(const Reply& reply) {
  Json out = Json::object();
  if (!begun_) {
    out["role"] = "assistant";
    out["content"] = reply.tool_calls.empty() ? Json("") : Json();
  }
  if (!reply.text.empty()) out["content"] = reply.text;
  if (!reply.reasoning.empty()) out["reasoning_content"] = reply.reasoning;
  for (const ToolCall& call : reply.tool_calls) {
    if (shape_.single_tool_call && tool_calls_ > 0) break;
    Json entry = {{"id", make_id("call_")},
                  {"type", "function"},
                  {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
    if (shape_.stream) entry["index"] = tool_calls_;
    ++tool_calls_;
    out["tool_calls"].push_back(std::move(entry));
  }
  return out;
}

Json ChoiceFormat::chat_logprobs(const Reply& reply) const {
  Json content = Json::array();
  for (const OutputToken& token : reply.tokens) {
    Json entry = chat_token(engine_.token_bytes(token.id), token.logprob);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const Candidate& other : token.top) top.push_back(chat_token(engine_.token_bytes(other.id), other.logprob));
    content.push_back(std::move(entry));
  }
  return {{"content", std::move(content)}};
}

Json ChoiceFormat::text_logprobs(const Reply& reply) {
  Json::array_t tokens, logprobs, tops, offsets;
  for (const OutputToken& token : reply.tokens) {
    const std::string_view bytes = engine_.token_bytes(token.id);
    Json top = Json::object();
    for (const Candidate& other : token.top) {
      top.emplace(token_text(engine_.token_bytes(other.id)), finite(other.logprob));
    }
    top.emplace(token_text(bytes), finite(token.logprob));
    tokens.emplace_back(token_text(bytes));
    logprobs.emplace_back(finite(token.logprob));
    tops.push_back(std::move(top));
    offsets.emplace_back(characters_);
    characters_ += std::ranges::count_if(bytes, [](char byte) { return (byte & 0xC0) != 0x80; });
  }
  return {{"tokens", std::move(tokens)},
          {"token_logprobs", std::move(logprobs)},
          {"top_logprobs", std::move(tops)},
          {"text_offset", std::move(offsets)}};
}

void ChoiceFormat::finish(const Result& result, Json& choice) const {
  // OpenAI has one word for a reply that was cut short.
  const bool cut_short = result.finish_reason != FinishReason::kStop;
  choice["finish_reason"] = cut_short ? "length" : tool_calls_ > 0 ? "tool_calls" : "stop";
  choice["native_finish_reason"] = to_string(result.finish_reason);
  choice["seed"] = result.seed;
  if (shape_.token_ids) choice["prompt_token_ids"] = result.prompt_token_ids;
}

}  // namespace stretto::server
