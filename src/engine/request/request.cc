#include "engine/request/request.h"

#include <algorithm>
#include <array>
#include <limits>
#include <random>

#include "base/error.h"
#include "base/json.h"
#include "base/spelling.h"
#include "engine/request/option_table.h"

namespace stretto {
namespace {

constexpr std::array<std::string_view, 3> kInputs = {"messages", "prompt", "prompt_token_ids"};

void reject_unknown_fields(const Json& fields) {
  std::vector<std::string> names(kInputs.begin(), kInputs.end());
  for (const OptionGroup& group : option_groups()) {
    for (const Option& option : group.options) names.emplace_back(option.name);
  }
  for (const auto& [name, value] : fields.get_ref<const Json::object_t&>()) {
    if (std::ranges::count(names, name) > 0) continue;
    reject("unknown option '{}'{}", name.substr(0, 80), suggest_name(name, names));
  }
}

// Returns the options that changed something.
std::vector<const Option*> apply_options(const Json& fields, int vocab_size, Request& request) {
  std::vector<const Option*> changed;
  for (const OptionGroup& group : option_groups()) {
    for (const Option& option : group.options) {
      const auto field = fields.find(option.name);
      if (field == fields.end() || (field->is_null() && !option.takes_null)) continue;
      const Request before = request;
      option.apply(request, {option.name, *field, option.range, vocab_size});
      // A null is also how people write "unset", so it is never refused.
      if (request != before && !field->is_null()) changed.push_back(&option);
    }
  }
  return changed;
}

void resolve_method(const RequestRules& rules, Request& request) {
  using enum GenerationMode;
  Settings& settings = request.settings;
  const bool fills_masks = rules.target.mask_token != kNoToken;
  if (request.linear_speculative && request.mode != kAr) request.mode = kLinearSpeculative;
  if (rules.target.canvas_length > 0) {
    if (request.mode.value_or(kDiffusion) != kDiffusion) reject("generation_mode: DiffusionGemma has only diffusion");
    settings.method = request.turbo ? Method::kTurboDiffusion : Method::kCanvasDiffusion;
  } else if (request.mode.value_or(kAr) != kAr && !fills_masks) {
    reject("generation_mode: this model has only ar; the other modes are Nemotron's");
  } else if (request.mode == kDiffusion) {
    settings.method = Method::kMaskedDiffusion;
  }

  if (settings.method != Method::kAutoregressive) {
    if (request.draft_kind.value_or(DraftKind::kNone) != DraftKind::kNone) {
      reject("draft_kind does not apply to diffusion, which verifies no drafts");
    }
    return;
  }
  DraftKind fallback = rules.loaded_drafter;
  if (request.mode == kLinearSpeculative) {
    fallback = DraftKind::kSelf;
  } else if (fallback == DraftKind::kNone && request.mode != kAr) {
    fallback = fills_masks ? DraftKind::kSelf : DraftKind::kNgram;
  }
  const DraftKind kind = settings.speculation.kind = request.draft_kind.value_or(fallback);
  if (request.mode == kLinearSpeculative && kind != DraftKind::kSelf) {
    reject("draft_kind must be self in the linear_speculative mode; use generation_mode ar with other kinds");
  }
  if (kind == DraftKind::kSelf && !fills_masks) reject("draft_kind self needs a Nemotron diffusion model");
  if (kind > DraftKind::kSelf && kind != rules.loaded_drafter) {
    reject("draft_kind {} needs a draft model of that kind, and none is loaded", kind_name(kind));
  }
  if (kind == DraftKind::kSelf && settings.masked.block_length > kMaxDraftBlock) {
    reject("block_length is {}; speculation takes at most {}", settings.masked.block_length, kMaxDraftBlock);
  }
}

// Returns the options that changed something, but that the method has no use for.
std::vector<const Option*> read_options(const Json& fields, const RequestRules& rules, Request& request) {
  reject_unknown_fields(fields);
  std::vector<const Option*> changed = apply_options(fields, rules.target.vocab_size, request);
  resolve_method(rules, request);
  std::erase_if(changed, [&](const Option* option) { return option->scope.holds(request); });
  return changed;
}

// Below 2^53, so that a JavaScript client can send it back.
uint64_t draw_seed() {
  std::random_device source;
  return (uint64_t{source()} << 32 | source()) >> 11;
}

// The options that a checkpoint's files set.
Json checkpoint_options(const TargetTraits& target, const Config& config, const Config& generation) {
  Json options = Json::object();
  const auto copy = [&](const Config& from, std::string_view key, std::string_view option) {
    if (from.has(key)) options[option] = from.json().at(key);
  };
  const std::optional<bool> samples = generation.find<bool>("do_sample");
  if (samples == true) options["temperature"] = 1;
  for (const char* key : {"temperature", "top_k", "top_p", "min_p"}) copy(generation, key, key);
  if (target.canvas_length == 0) copy(generation, "repetition_penalty", "repetition_penalty");
  if (samples == false) options["temperature"] = 0;

  if (target.mask_token != kNoToken) {
    copy(config, "default_generation_mode", "generation_mode");
    for (const std::string option : {"sampler", "steps", "threshold", "min_threshold", "sampling_scaling_factor"}) {
      copy(config, "default_diffusion_" + option, option);
    }
  }
  if (target.canvas_length > 0) {
    const Config sampler = generation.child("sampler_config");
    if (const auto name = sampler.find<std::string>("_cls_name"); name && name != "EntropyBoundSamplerConfig") {
      fail("{}: the sampler {} is not supported; expected EntropyBoundSamplerConfig", sampler.name(), *name);
    }
    copy(sampler, "entropy_bound", "entropy_bound");
    for (const Config& from : {generation, generation.child("linear_temperature_schedule_config"),
                               generation.child("diffusion_stopping_config")}) {
      for (const char* key : {"max_denoising_steps", "t_min", "t_max", "stability_threshold", "confidence_threshold"}) {
        copy(from, key, key);
      }
    }
  }
  return options;
}

std::vector<Token> read_stop_tokens(const TargetTraits& target, const Config& config, const Config& generation,
                                    Token tokenizer_eos) {
  if (const auto ids = generation.find<std::vector<int>>("eos_token_id")) return *ids;
  // Without a generation config, the model's may name only the end of a document, and the tokenizer's that of a turn.
  const std::vector<int> fallback(target.mask_token != kNoToken ? 1 : 0, 11);
  std::vector<int> ids = config.get("eos_token_id", config.child("text_config").get("eos_token_id", fallback));
  if (tokenizer_eos != kNoToken) ids.push_back(tokenizer_eos);
  return ids;
}

}  // namespace

RequestRules read_request_rules(const Target& target, const DraftModel* drafter, const Config& config,
                                const Config& generation, Token tokenizer_eos) {
  RequestRules rules{.target = target.traits(),
                     .loaded_drafter = drafter != nullptr ? drafter->traits().kind : DraftKind::kNone};
  rules.defaults.mask_token = rules.target.mask_token;
  rules.defaults.recurrent = target.cache_layout().state_bytes > 0;
  rules.defaults.settings.stop_tokens = read_stop_tokens(rules.target, config, generation, tokenizer_eos);
  if (rules.target.canvas_length > 0) rules.checkpoint_max_tokens = generation.size("max_new_tokens", 256);
  const Json options = checkpoint_options(rules.target, config, generation);
  try {
    apply_options(options, rules.target.vocab_size, rules.defaults);
  } catch (const Error& error) {
    fail("the checkpoint's generation defaults: {}", error.what());
  }
  return rules;
}

Request read_request(const Json& fields, const RequestRules& rules) {
  if (!fields.is_object()) reject("a request must be a JSON object");
  Request request = rules.defaults;
  if (const std::vector<const Option*> unused = read_options(fields, rules, request); !unused.empty()) {
    reject("{} applies only to {}", unused.front()->name, unused.front()->scope.needs);
  }

  Settings& settings = request.settings;
  settings.max_tokens = request.max_tokens.value_or(std::numeric_limits<int>::max());
  if (settings.max_tokens == 0) settings.max_tokens = rules.checkpoint_max_tokens;
  if (settings.max_tokens == 0) reject("max_tokens is 0; expected at least 1");
  if (request.ignore_eos) settings.stop_tokens.clear();
  settings.stop_tokens.insert(settings.stop_tokens.end(), request.extra_stop_tokens.begin(),
                              request.extra_stop_tokens.end());
  settings.sampling.seed = request.seed ? *request.seed : draw_seed();
  request.logprobs |= settings.sampling.top_logprobs > 0;
  return request;
}

std::vector<std::string_view> inapplicable_options(const Json& fields, const RequestRules& rules) {
  Request request = rules.defaults;
  std::vector<std::string_view> names;
  for (const Option* option : read_options(fields, rules, request)) names.push_back(option->name);
  return names;
}

std::string kind_name(DraftKind kind) {
  constexpr std::array kNames = {"plain", "ngram", "self", "dflash", "eagle3", "mtp"};
  return kNames[static_cast<size_t>(kind)];
}

std::string method_name(const Settings& settings) {
  if (settings.method == Method::kAutoregressive) return kind_name(settings.speculation.kind);
  return settings.method == Method::kTurboDiffusion ? "turbo" : "diffusion";
}

}  // namespace stretto
