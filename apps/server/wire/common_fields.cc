#include "server/wire/common_fields.h"

#include <string>
#include <utility>

namespace stretto::server {
namespace {

constexpr const char* kVariables = "chat_template_kwargs";

// Clients and routers that were written for other engines send these with every request.
constexpr MissingFeature kOtherEnginesFeatures[] = {
    // vLLM, SGLang and their routers.
    {"allowed_token_ids", "[]", "use logit_bias or choice"},
    {"bad_words", "[]", "use logit_bias"},
    {"detokenize", "true"},
    {"early_stopping", "false"},
    {"include_reasoning", "true"},
    {"include_stop_str_in_output", "false"},
    {"length_penalty", "1"},
    {"no_stop_trim", "false"},
    {"return_hidden_states", "false"},
    {"return_tokens_as_token_ids", "false", "use return_token_ids"},
    {"separate_reasoning", "true"},
    {"spaces_between_special_tokens", "true"},
    {"stream_reasoning", "true"},
    {"use_beam_search", "false"},
    // llama.cpp, Ollama and the chat front ends that are written for them.
    {"dry_multiplier", "0"},
    {"dynatemp_range", "0"},
    {"lora", "[]", "start the server with --adapter"},
    {"min_keep", "0"},
    {"mirostat", "0"},
    {"n_predict", "-1", "use max_tokens"},
    {"n_probs", "0", "use top_logprobs"},
    {"options", "{}", "give each option as a field of the request"},
    {"repeat_penalty", "1", "use repetition_penalty"},
    {"tfs_z", "1"},
    {"top_a", "0"},
    {"top_n_sigma", "-1"},
    {"typical_p", "1"},
    {"xtc_probability", "0"},
};

void drop_inert_fields(Fields& fields) {
  // There is one model, so a client's name for it says nothing.
  fields.drop({"model", "id", "request_id", "rid", "session_id", "user", "safety_identifier", "metadata",
               "client_metadata", "store", "service_tier", "priority", "storage_routing"});
  // Hints about caching, and about keeping the model loaded.
  fields.drop({"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "cache_prompt",
               "id_slot", "n_keep", "n_cache_reuse", "keep_alive", "timings_per_token", "return_progress"});
  // These only tune samplers that must be off.
  fields.drop({"dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers", "dynatemp_exponent",
               "mirostat_eta", "mirostat_tau", "repeat_last_n", "xtc_threshold"});
  fields.drop_neutral(kOtherEnginesFeatures);
}

}  // namespace

void read_effort(Fields& from, std::string_view name, Fields& options) {
  if (!from.has(name)) return;
  const std::string effort = from.take_choice(name, {"none", "minimal", "low", "medium", "high", "xhigh", "max"});
  if (effort != "none") add_template_variable(options, "reasoning_effort", effort);
  set_thinking(options, effort != "none");
}

void add_template_variable(Fields& options, const char* name, Json value) {
  Json variables = options.take(kVariables);
  if (!variables.is_null() && !variables.is_object()) options.refuse(kVariables, "must be an object");
  variables.emplace(name, std::move(value));
  options.set(kVariables, std::move(variables));
}

void set_thinking(Fields& options, bool thinks) {
  if (!options.peek(kVariables).contains("enable_thinking")) options.set_default("enable_thinking", thinks);
}

Request read_request(const EngineCore& engine, Fields options, std::string_view input_name, Json input) {
  drop_inert_fields(options);
  for (const char* name : {"messages", "prompt", "prompt_token_ids"}) {
    if (options.has(name)) options.refuse(name, "does not belong in this request");
  }
  options.set(input_name, std::move(input));
  return engine.read(std::move(options).release());
}

}  // namespace stretto::server
