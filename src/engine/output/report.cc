#include "engine/output/report.h"

#include <array>
#include <cmath>

#include "base/json.h"

namespace stretto {
namespace {

using Statistics = std::map<std::string, Statistic>;

double ratio(double part, double whole) { return whole > 0 ? part / whole : 0; }

// The double that prints as a setting was written: 0.45, not 0.449999988.
double as_written(float value) { return std::round(value * 1e6) / 1e6; }

void add_speculation(const Counters& counters, const Settings& settings, const TargetTraits& target,
                     Statistics& stats) {
  stats["draft_rounds"] = counters.draft_rounds;
  stats["draft_n"] = counters.drafted;
  stats["draft_n_accepted"] = counters.drafts_accepted;
  stats["draft_acceptance_rate"] = ratio(counters.drafts_accepted, counters.drafted);
  stats["draft_tokens_per_round"] = ratio(counters.draft_rounds + counters.drafts_accepted, counters.draft_rounds);
  stats["draft_mean_drafts"] = ratio(counters.drafted, counters.draft_rounds);
  if (settings.speculation.kind == DraftKind::kSelf)
    stats["draft_lora"] = settings.speculation.lora && target.has_draft_lora;
}

void add_masked(const Counters& counters, const Request& request, int64_t generated, Statistics& stats) {
  constexpr std::array<const char*, 5> kRuleNames = {"native", "fixed", "confidence_threshold_ref",
                                                     "confidence_threshold_bound", "cumulative_error"};
  const MaskedSettings& masked = request.settings.masked;
  stats["diffusion_sampler"] = kRuleNames[static_cast<size_t>(masked.rule)];
  if (masked.rule == UnmaskRule::kBound) stats["diffusion_min_threshold"] = as_written(masked.min_threshold);
  stats["diffusion_sampling_scaling_factor"] = as_written(masked.factor());
  stats["diffusion_transformers_parity"] = request.parity.value_or(masked.rule == UnmaskRule::kNative);
  stats["diffusion_head_scoring"] = request.chunked_head ? "chunked_masked" : "project_full_logits";
  stats["diffusion_blocks"] = counters.blocks;
  stats["diffusion_denoise_nfe"] = counters.denoise_passes;
  stats["diffusion_post_block_nfe"] = counters.commit_passes;
  stats["diffusion_mixed_ar_forwards"] = counters.blend_passes;
  stats["diffusion_total_nfe"] = counters.denoise_passes + counters.commit_passes + counters.blend_passes;
  stats["diffusion_argmax_only_steps"] = counters.forced_steps;
  stats["diffusion_confidence_steps"] = counters.denoise_passes - counters.forced_steps;
  stats["diffusion_masked_rows_scored"] = counters.head_rows;
  stats["diffusion_accepted_tokens"] = counters.unmasked;
  stats["diffusion_generated_tokens"] = generated;
  if (counters.denoise_passes > 0) {
    stats["diffusion_tokens_per_denoise_forward"] = ratio(counters.unmasked, counters.denoise_passes);
  }
}

void add_canvas(const Counters& counters, double seconds, bool finished, Statistics& stats) {
  stats["diffusion_canvas_index"] = counters.blocks;
  stats["diffusion_block_complete"] = finished;
  stats["diffusion_canvas_tokens"] = counters.canvas_tokens;
  stats["diffusion_denoising_steps"] = counters.denoise_passes;
  stats["diffusion_work_tokens"] = counters.layer_rows;
  stats["diffusion_head_tokens"] = counters.head_rows;
  stats["diffusion_canvas_tps"] = ratio(counters.canvas_tokens, seconds);
  stats["diffusion_work_tps"] = ratio(counters.layer_rows, seconds);
}

void add_logprobs(const Reply& reply, bool with_top, Json& json) {
  Json logprobs = Json::array();
  Json tops = Json::array();
  for (const OutputToken& token : reply.tokens) {
    logprobs.push_back(token.logprob);
    Json& top = tops.emplace_back(Json::array());
    for (const Candidate& candidate : token.top) top.push_back({{"id", candidate.id}, {"logprob", candidate.logprob}});
  }
  json["logprobs"] = std::move(logprobs);
  if (with_top) json["top_logprobs"] = std::move(tops);
}

}  // namespace

std::string_view to_string(FinishReason reason) {
  constexpr std::array<std::string_view, 4> kNames = {"stop", "length", "repetition", "cancelled"};
  return kNames[static_cast<size_t>(reason)];
}

Statistics collect_statistics(const Job& job, const Request& request, const TargetTraits& target, size_t memory_bytes) {
  const Sequence& sequence = job.sequence;
  const Counters& counters = sequence.counters;
  const Settings& settings = sequence.settings();
  const Clock::time_point now = Clock::now();
  const double prompt_time = seconds_between(job.admitted.value_or(now), job.prefilled.value_or(now));
  const double generation_time = seconds_between(job.prefilled.value_or(now), now);
  const int64_t prompt = sequence.prompt_size();
  const int64_t generated = sequence.size() - prompt;
  // Except on a canvas, the prefill's last pass gives the first token.
  const int64_t first = job.prefilled && target.canvas_length == 0 ? 1 : 0;

  Statistics stats = {{"method", method_name(settings)},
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
  if (sequence.grammar() && settings.method != Method::kAutoregressive) stats["diffusion_steered"] = counters.steered;
  if (settings.method == Method::kAutoregressive) {
    add_speculation(counters, settings, target, stats);
  } else if (settings.method == Method::kMaskedDiffusion) {
    add_masked(counters, request, generated, stats);
  } else {
    add_canvas(counters, generation_time, sequence.finish_reason().has_value(), stats);
  }
  return stats;
}

std::string result_json(const Result& result, const Request& request, const std::string& id) {
  const Reply& reply = result.reply;
  Json json = Json::object();
  if (!id.empty()) json["id"] = parse_json(id, "id");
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
  json["seed"] = result.seed;
  if (request.logprobs) add_logprobs(reply, request.settings.sampling.top_logprobs > 0, json);
  Json& stats = json["stats"];
  for (const auto& [name, value] : result.stats) {
    std::visit([&, &key = name](const auto& held) { stats[key] = held; }, value);
  }
  return dump_json(json);
}

}  // namespace stretto
