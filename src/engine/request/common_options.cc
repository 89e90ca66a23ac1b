// The options that every method has.

#include <algorithm>
#include <random>

#include "base/error.h"
#include "base/json.h"
#include "base/keyed_random.h"
#include "decode/speculative/speculation.h"
#include "engine/request/option_table.h"

namespace stretto {
namespace {

using enum OptionType;
using Value = const OptionValue&;

constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopBytes = 4096;
constexpr float kMinTemperature = 1e-5F;  // Below this, dividing by it overflows sooner than it changes a pick.

constexpr OptionScope kCausalPrompts{"models whose prompt attention is causal", [](const Request& r) {
                                       return r.model->target.traits().family.prompt_block == 1;
                                     }};

void set_max_tokens(Request& r, Value v) { r.max_tokens = v.integer(); }
void set_eos(Request& r, Value v) { r.settings.stop_tokens = v.tokens(); }
void set_draft_frames(Request& r, Value v) { r.settings.draft_frames = v.boolean(); }

void set_stop(Request& r, Value v) {
  r.stop = v.strings();
  const auto unfit = [](const std::string& stop) { return stop.empty() || stop.size() > kMaxStopBytes; };
  if (r.stop.size() > kMaxStopStrings || std::ranges::any_of(r.stop, unfit)) {
    v.refuse(strformat("at most {} strings of 1 to {} bytes", kMaxStopStrings, kMaxStopBytes));
  }
}

// The digest is keyed for each process, so that nobody can search offline for a salt that collides with another's.
uint64_t digest_salt(std::string_view salt) {
  static const uint64_t secret = uint64_t{std::random_device()()} << 32 | std::random_device()();
  uint64_t digest = secret;
  for (const unsigned char byte : salt) digest = mix(digest + byte) ^ secret;
  return salt.empty() ? 0 : digest | 1;
}

// Below 2^53, so that a JavaScript client can send it back.
uint64_t draw_seed() {
  std::random_device source;
  return (uint64_t{source()} << 32 | source()) >> 11;
}

void finish_reply_options(Request& r) {
  Settings& settings = r.settings;
  settings.max_tokens = r.max_tokens.value_or(std::numeric_limits<int>::max());
  if (settings.max_tokens == 0 && settings.prompt_logprobs) {
    // Nothing is generated, so the plainest method will do.
    settings.method = &kAutoregressive;
    settings.speculation = {};
  } else if (settings.max_tokens == 0) {
    settings.max_tokens = r.model->max_tokens;
    if (settings.max_tokens == 0) reject_field("max_tokens", "max_tokens is 0; expected at least 1");
  }
  if (r.ignore_eos) {
    settings.stop_tokens.clear();
  } else {
    r.stop.insert(r.stop.end(), r.model->stop_strings.begin(), r.model->stop_strings.end());
  }
  settings.stop_tokens.insert(settings.stop_tokens.end(), r.extra_stop_tokens.begin(), r.extra_stop_tokens.end());
  settings.sampling.seed = r.seed ? *r.seed : draw_seed();
  r.logprobs |= settings.sampling.top_logprobs > 0;
}

// clang-format off
constexpr Option kCommon[] = {
  {"id", kString, "", {}, kAll, "Returned with the result; any JSON value.", [](Request& r, Value v) { r.id = v.shared(); }, /*takes_null=*/true},
  {"max_tokens", kInteger, "up to the context", kFromZero, kAll,
   "The longest reply, stop token included. 0 only scores the prompt if prompt_logprobs is set; otherwise, for "
   "DiffusionGemma, it is the checkpoint's.", set_max_tokens},
  {"stop", kStrings, "", {}, kAll, "Text that ends the answer, and is left out of it. At most 64 strings.", set_stop},
  {"stop_token_ids", kJson, "", {}, kAll, "Tokens that end the reply, besides the checkpoint's.",
   [](Request& r, Value v) { r.extra_stop_tokens = v.tokens(); }},
  {"ignore_eos", kBoolean, "false", {}, kAll, "Go on past the checkpoint's stop tokens and stop strings.",
   [](Request& r, Value v) { r.ignore_eos = v.boolean(); }},
  {"skip_special_tokens", kBoolean, "true", {}, kAll, "Leave special tokens out of the text.",
   [](Request& r, Value v) { r.skip_special_tokens = v.boolean(); }},
  {"logprobs", kBoolean, "false", {}, kAll, "Report each token's log-probability, before bias, penalties and temperature.",
   [](Request& r, Value v) { r.logprobs = v.boolean(); }},
  {"top_logprobs", kInteger, "0", {0, kMaxAlternatives}, kAll, "Also report this many of the likeliest tokens at each position.",
   [](Request& r, Value v) { r.settings.sampling.top_logprobs = v.integer(); }},
  {"prompt_logprobs", kInteger, "", {0, kMaxAlternatives}, kCausalPrompts,
   "Report the log-probability of each token of the prompt, and this many of the likeliest tokens beside it.",
   [](Request& r, Value v) { r.settings.prompt_logprobs = v.integer(); }},
  {"draft_frames", kBoolean, "false", {}, kAll, "Stream the tokens that are not final yet.", set_draft_frames},
  {"prefill_step_size", kInteger, "the device's", kFromOne, kAll, "The most prompt tokens in one pass. It changes no result.",
   [](Request& r, Value v) { r.settings.prefill_step_size = v.integer(); }},
  {"cache_salt", kString, "", {}, kAll, "Requests reuse each other's prefixes and lookup text only if they give the same salt.",
   [](Request& r, Value v) { r.cache_salt = digest_salt(v.string()); }},
};

constexpr Option kSampling[] = {
  {"temperature", kNumber, "the checkpoint's, else 0", {0, 100}, kAll, "0 takes the likeliest token.",
   [](Request& r, Value v) { r.settings.sampling.temperature = v.number() > 0 ? std::max<float>(v.number(), kMinTemperature) : 0; }},
  {"top_k", kInteger, "the checkpoint's, else 0", {-1, kNoMax}, kAll, "Sample among this many tokens; 0 and -1 are off.",
   [](Request& r, Value v) { r.settings.sampling.top_k = std::max(0, v.integer()); }},
  {"top_p", kNumber, "the checkpoint's, else 1", kShare, kAll, "Sample among the likeliest tokens that hold this probability.",
   [](Request& r, Value v) { r.settings.sampling.top_p = std::max(v.number(), 1e-6); }},
  {"min_p", kNumber, "the checkpoint's, else 0", kShare, kAll, "Drop tokens below this share of the likeliest one's probability.",
   [](Request& r, Value v) { r.settings.sampling.min_p = v.number(); }},
  {"repetition_penalty", kNumber, "the checkpoint's, else 1", {0.01, 100}, kTokenByToken,
   "Weakens the logits of tokens in the prompt or the reply by this factor.",
   [](Request& r, Value v) { r.settings.sampling.repetition_penalty = v.number(); }},
  {"presence_penalty", kNumber, "0", {-2, 2}, kTokenByToken, "Taken from the logit of each token in the reply.",
   [](Request& r, Value v) { r.settings.sampling.presence_penalty = v.number(); }},
  {"frequency_penalty", kNumber, "0", {-2, 2}, kTokenByToken, "Taken from a token's logit for each time that it is in the reply.",
   [](Request& r, Value v) { r.settings.sampling.frequency_penalty = v.number(); }},
  {"logit_bias", kJson, "", {-1e4, 1e4}, kAll, R"(Added to logits, by token id: {"17": -100}.)",
   [](Request& r, Value v) { r.settings.sampling.logit_bias = v.token_numbers(); }},
  {"seed", kInteger, "drawn, and reported", {}, kAll, "Fixes every random draw.", [](Request& r, Value v) { r.seed = v.bits(); }},
};

// mlx-vlm's names.
constexpr Option kCommonAliases[] = {
  {"gen_length", kInteger, "", kFromZero, kAll, "", set_max_tokens},
  {"max_new_tokens", kInteger, "", kFromZero, kAll, "", set_max_tokens},
  {"eos_id", kJson, "", {}, kAll, "", set_eos},
  {"eos_token_id", kJson, "", {}, kAll, "", set_eos},
  {"diffusion_show_unmasking", kBoolean, "", {}, kAll, "", set_draft_frames},
};
// clang-format on

}  // namespace

constinit const OptionGroup kReplyOptions{"Reply", kCommon, kCommonAliases, {.finish = finish_reply_options}};
constinit const OptionGroup kSamplingOptions{"Sampling", kSampling};

}  // namespace stretto
