#include "server/openai/choices_format.h"

#include <climits>
#include <utility>

#include "server/openai/shapes.h"
#include "statistic.h"

namespace stretto::server {
namespace {

constexpr MissingFeature kMissingFromChoices[] = {
    {"functions", "[]", "use tools"},
    {"function_call", R"("none")", "use tool_choice"},
    {"modalities", R"(["text"])"},
    {"audio", "", "the reply is text"},
    {"verbosity", R"("medium")", "ask for the length in a message"},
    {"web_search_options"},
    {"moderation"},
};

Json format_usage(const Outcome& outcome) {
  const Usage& usage = outcome.usage;
  Json details = {{"reasoning_tokens", usage.reasoning_tokens}};
  for (const char* name : {"accepted_prediction_tokens", "rejected_prediction_tokens"}) {
    double sum = 0;
    for (const Result* result : outcome.results) sum += result != nullptr ? statistic(*result, name) : 0;
    details[name] = static_cast<int64_t>(sum);
  }
  return {{"prompt_tokens", usage.prompt_tokens},
          {"completion_tokens", usage.completion_tokens},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
          {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
          {"completion_tokens_details", std::move(details)}};
}

Json format_frame(const DraftFrame& frame) {
  Json spans = Json::array();
  for (const DraftSpan& span : frame.spans) {
    spans.push_back({{"text", span.text}, {"tokens", span.tokens}, {"settled", span.settled}});
  }
  return {{"step", frame.step}, {"total_steps", frame.total_steps}, {"spans", std::move(spans)}};
}

// In the form of the engine's own results. Nothing comes before the first token, so it has a null.
void add_prompt_logprobs(const Result& result, bool with_top, Json& choice) {
  Json::array_t logprobs(1);
  Json::array_t tops(1);
  for (const OutputToken& token : result.prompt_logprobs) {
    logprobs.emplace_back(wire_logprob(token.logprob));
    Json& top = tops.emplace_back(Json::array());
    for (const Candidate& other : token.top)
      top.push_back({{"id", other.id}, {"logprob", wire_logprob(other.logprob)}});
  }
  choice["prompt_logprobs"] = std::move(logprobs);
  if (with_top) choice["prompt_top_logprobs"] = std::move(tops);
}

const char* finish_reason(const Result& result) {
  if (result.finish_reason != FinishReason::kStop) return "length";  // OpenAI has one word for a reply cut short.
  return result.reply.tool_calls.empty() ? "stop" : "tool_calls";
}

}  // namespace

ChoicesOptions read_choices_options(Fields& fields, int max_choices) {
  // vLLM's clients put the options that vLLM itself does not declare, such as a diffusion model's, in this object.
  Json extra = fields.take_object("vllm_xargs").release();
  for (auto& [name, value] : extra.get_ref<Json::object_t&>()) fields.set_default(name, std::move(value));

  fields.drop_neutral(kMissingFromChoices);
  ChoicesOptions options{.choices_per_prompt = fields.take_count("n", 1, max_choices).value_or(1),
                         .stream = fields.take_flag("stream"),
                         .token_ids = fields.take_flag("return_token_ids")};
  if (const auto best_of = fields.take_count("best_of", 1, kMaxChoices);
      best_of && best_of != options.choices_per_prompt) {
    fields.refuse("best_of", "is supported only when it equals n");
  }
  if (const auto limit = fields.take_count("max_completion_tokens", 0, INT_MAX)) fields.set("max_tokens", *limit);

  Fields stream_options = fields.take_object("stream_options");
  options.final_usage = stream_options.take_flag("include_usage");
  options.running_usage = stream_options.take_flag("continuous_usage_stats");
  stream_options.drop({"include_obfuscation"});
  stream_options.check_all_taken();
  return options;
}

ChoicesFormat::ChoicesFormat(CallContext context, const ChoicesOptions& options, const char* object)
    : context_(std::move(context)), options_(options), object_(object) {}

Json ChoicesFormat::whole(const Outcome& outcome) {
  Json::array_t choices;
  for (int choice = 0; choice < std::ssize(outcome.results); ++choice) {
    const Result& result = *outcome.results[choice];
    choices.push_back(last_piece(outcome, choice, result.reply));
    if (outcome.results.size() > 1) choices.back()["stats"] = format_stats(result);
  }
  Json reply = envelope(std::move(choices));
  reply["usage"] = format_usage(outcome);
  reply["stats"] = format_stats(*outcome.results.front());
  return reply;
}

void ChoicesFormat::add(const Outcome& outcome, int choice, const Event& event, EventStream& out) {
  const Reply& added = event.added;
  const bool ends_frame = std::exchange(progress_[choice].shows_frame, event.frame.has_value());
  const bool shows_tokens = options_.logprobs || options_.token_ids || options_.running_usage;
  const bool has_news = !added.text.empty() || !added.reasoning.empty() || !added.tool_calls.empty() ||
                        (shows_tokens && !added.tokens.empty()) || event.frame || ends_frame;
  if (!has_news) return;
  Json next = piece(outcome, choice, added);
  if (event.frame) next["draft_frame"] = format_frame(*event.frame);
  out.add(chunk(outcome, std::move(next)));
}

void ChoicesFormat::end_choice(const Outcome& outcome, int choice, EventStream& out) {
  send_last(outcome, choice, {}, out);
}

void ChoicesFormat::send_last(const Outcome& outcome, int choice, const Reply& rest, EventStream& out) {
  Json last = chunk(outcome, last_piece(outcome, choice, rest));
  last["stats"] = format_stats(*outcome.results[choice]);
  out.add(last);
}

void ChoicesFormat::end(const Outcome& outcome, EventStream& out) {
  if (options_.final_usage) {
    Json last = envelope({});
    last["usage"] = format_usage(outcome);
    out.add(last);
  }
  out.bytes += "data: [DONE]\n\n";
}

void ChoicesFormat::fail(const HttpError& error, EventStream& out) { out.add(openai_error(error)); }

Json ChoicesFormat::piece(const Outcome& outcome, int choice, const Reply& reply) {
  Json out = Json::object();
  out.get_ref<Json::object_t&>().reserve(12);  // Growing would copy the members.
  out["index"] = choice;
  write_content(outcome, choice, reply, !std::exchange(progress_[choice].begun, true), out);
  out["finish_reason"] = nullptr;
  if (options_.token_ids) {
    Json& ids = out["token_ids"] = Json::array();
    for (const OutputToken& token : reply.tokens) ids.push_back(token.id);
  }
  return out;
}

Json ChoicesFormat::last_piece(const Outcome& outcome, int choice, const Reply& reply) {
  const Result& result = *outcome.results[choice];
  Json out = piece(outcome, choice, reply);
  out["finish_reason"] = finish_reason(result);
  out["native_finish_reason"] = to_string(result.finish_reason);
  out["seed"] = result.seed;
  if (options_.token_ids) out["prompt_token_ids"] = result.prompt_token_ids;
  if (options_.prompt_logprobs) add_prompt_logprobs(result, *options_.prompt_logprobs > 0, out);
  return out;
}

Json ChoicesFormat::envelope(Json::array_t choices) const {
  Json out = Json::object();
  out.get_ref<Json::object_t&>().reserve(7);
  out["id"] = context_.id;
  out["object"] = object_;
  out["created"] = context_.created;
  out["model"] = context_.model_name;
  out["choices"] = std::move(choices);
  return out;
}

Json ChoicesFormat::chunk(const Outcome& outcome, Json piece) const {
  Json out = envelope({});
  out["choices"].push_back(std::move(piece));
  if (options_.running_usage || options_.final_usage) {
    out["usage"] = options_.running_usage ? format_usage(outcome) : Json();
  }
  return out;
}

}  // namespace stretto::server
