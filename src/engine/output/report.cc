#include "engine/output/report.h"

#include <array>

#include "base/json.h"

namespace stretto {
namespace {

// Each list starts as `head`.
void add_logprobs(const std::vector<OutputToken>& tokens, const std::string& prefix, const Json& head, bool with_top,
                  Json& json) {
  Json logprobs = head;
  Json tops = head;
  for (const OutputToken& token : tokens) {
    logprobs.push_back(token.logprob);
    Json& top = tops.emplace_back(Json::array());
    for (const Candidate& candidate : token.top) top.push_back({{"id", candidate.id}, {"logprob", candidate.logprob}});
  }
  json[prefix + "logprobs"] = std::move(logprobs);
  if (with_top) json[prefix + "top_logprobs"] = std::move(tops);
}

}  // namespace

std::string_view to_string(FinishReason reason) {
  constexpr std::array<std::string_view, 4> kNames = {"stop", "length", "repetition", "cancelled"};
  return kNames[static_cast<size_t>(reason)];
}

Statistics collect_statistics(const Job& job, const TargetTraits& target, size_t memory_bytes) {
  const Sequence& sequence = job.sequence;
  const Counters& counters = sequence.counters;
  const Method& method = *sequence.settings().method;
  const Clock::time_point now = Clock::now();
  const double prompt_time = seconds_between(job.admitted.value_or(now), job.prefilled.value_or(now));
  const double generation_time = seconds_between(job.prefilled.value_or(now), now);
  const int64_t prompt = sequence.prompt_size();
  const int64_t generated = sequence.size() - prompt;
  const int64_t first = job.prefilled && method.prefill_gives_token ? 1 : 0;

  Statistics stats = {{"method", std::string(method.name)},
                      {"prompt_tokens", prompt},
                      {"cached_tokens", int64_t{job.cached_tokens}},
                      {"generation_tokens", generated},
                      {"total_tokens", prompt + generated},
                      {"passes", counters.passes},
                      {"tokens_per_pass", ratio(generated, counters.decode_passes + first)},
                      {"queue_time", seconds_between(job.submitted, job.admitted.value_or(now))},
                      {"prompt_time", prompt_time},
                      {"generation_time", generation_time},
                      {"prompt_tps", ratio(prompt - job.cached_tokens, prompt_time)},
                      {"generation_tps", ratio(std::max<int64_t>(0, generated - first), generation_time)},
                      {"peak_memory", memory_bytes / 1e9}};
  method.report({sequence, target, generation_time}, stats);
  return stats;
}

std::string result_json(const Result& result, const Request& request) {
  const Reply& reply = result.reply;
  Json json = Json::object();
  if (request.id) json["id"] = *request.id;
  json["prompt_token_ids"] = result.prompt_token_ids;
  Json token_ids = Json::array();
  for (const OutputToken& token : reply.tokens) token_ids.push_back(token.id);
  json["token_ids"] = std::move(token_ids);
  json["text"] = reply.text;
  if (!reply.reasoning.empty()) json["reasoning_content"] = reply.reasoning;
  for (const ToolCall& call : reply.tool_calls) {
    json["tool_calls"].push_back(
        {{"type", "function"}, {"function", {{"name", call.name}, {"arguments", call.arguments}}}});
  }
  json["finish_reason"] = to_string(result.finish_reason);
  if (!result.stop_string.empty()) json["stop_string"] = result.stop_string;
  json["seed"] = result.seed;
  if (request.logprobs) add_logprobs(reply.tokens, "", Json::array(), request.settings.sampling.top_logprobs > 0, json);
  if (const std::optional<int> top = request.settings.prompt_logprobs) {
    add_logprobs(result.prompt_logprobs, "prompt_", Json::array({nullptr}), *top > 0, json);
  }
  Json& stats = json["stats"];
  for (const auto& [name, value] : result.stats) {
    std::visit([&, &key = name](const auto& held) { stats[key] = held; }, value);
  }
  return dump_json(json);
}

}  // namespace stretto
