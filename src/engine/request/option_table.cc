#include "engine/request/option_table.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/json.h"

namespace stretto {
namespace {

using enum OptionType;
using Value = const OptionValue&;

constexpr double kNoMax = std::numeric_limits<int>::max();
constexpr NumberRange kShare{0, 1};
constexpr NumberRange kFromZero{0, kNoMax};
constexpr NumberRange kFromOne{1, kNoMax};

constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopBytes = 4096;
constexpr float kMinTemperature = 1e-5F;  // Below this, dividing by it overflows sooner than it changes a pick.

bool is(const Request& r, Method method) { return r.settings.method == method; }
bool on_canvas(const Request& r) { return is(r, Method::kCanvasDiffusion) || is(r, Method::kTurboDiffusion); }
bool self_drafts(const Request& r) { return r.settings.speculation.kind == DraftKind::kSelf; }
bool unmasks_by(const Request& r, UnmaskRule rule) {
  return is(r, Method::kMaskedDiffusion) && r.settings.masked.rule == rule;
}
bool turbo_by(const Request& r, AcceptRule rule) {
  return is(r, Method::kTurboDiffusion) && r.settings.turbo.rule == rule;
}
bool standard_by(const Request& r, AcceptRule rule) {
  return is(r, Method::kCanvasDiffusion) && r.settings.canvas.rule == rule;
}

constexpr OptionScope kAll{"", [](const Request&) { return true; }};
constexpr OptionScope kTokenByToken{"plain and speculative decoding",
                                    [](const Request& r) { return is(r, Method::kAutoregressive); }};
constexpr OptionScope kSelfDraft{"Nemotron's linear_speculative mode", self_drafts};
constexpr OptionScope kTrees{"DFlash on a model without recurrent layers", [](const Request& r) {
                               return r.settings.speculation.tree_size == 0 ||
                                      (r.settings.speculation.kind == DraftKind::kDflash && !r.recurrent);
                             }};
constexpr OptionScope kMasked{"Nemotron's diffusion mode",
                              [](const Request& r) { return is(r, Method::kMaskedDiffusion); }};
constexpr OptionScope kBlocks{"Nemotron's diffusion and linear_speculative modes",
                              [](const Request& r) { return is(r, Method::kMaskedDiffusion) || self_drafts(r); }};
constexpr OptionScope kFixedSampler{"the fixed sampler",
                                    [](const Request& r) { return unmasks_by(r, UnmaskRule::kFixed); }};
constexpr OptionScope kBoundSampler{"the confidence_threshold_bound sampler",
                                    [](const Request& r) { return unmasks_by(r, UnmaskRule::kBound); }};
constexpr OptionScope kRankSamplers{
    "the confidence_threshold_ref and confidence_threshold_bound samplers",
    [](const Request& r) { return unmasks_by(r, UnmaskRule::kReference) || unmasks_by(r, UnmaskRule::kBound); }};
constexpr OptionScope kDiffusion{"the diffusion methods",
                                 [](const Request& r) { return !is(r, Method::kAutoregressive); }};
constexpr OptionScope kCanvas{"DiffusionGemma", on_canvas};
constexpr OptionScope kStandard{"DiffusionGemma's standard denoiser",
                                [](const Request& r) { return is(r, Method::kCanvasDiffusion); }};
constexpr OptionScope kStandardConfidence{"diffusion_sampler confidence-threshold",
                                          [](const Request& r) { return standard_by(r, AcceptRule::kConfidence); }};
constexpr OptionScope kEntropyRule{"DiffusionGemma's entropy-bound rule", [](const Request& r) {
                                     return standard_by(r, AcceptRule::kEntropyBound) ||
                                            turbo_by(r, AcceptRule::kEntropyBound);
                                   }};
constexpr OptionScope kUnfrozen{"the standard denoiser, and turbo when it is not monotone", [](const Request& r) {
                                  return on_canvas(r) && !(r.turbo && r.settings.turbo.monotone);
                                }};
constexpr OptionScope kTurbo{"the turbo denoiser (diffusion_turbo)",
                             [](const Request& r) { return is(r, Method::kTurboDiffusion); }};
constexpr OptionScope kTurboEntropy{"turbo_accept entropy-bound",
                                    [](const Request& r) { return turbo_by(r, AcceptRule::kEntropyBound); }};
constexpr OptionScope kTurboConfidence{"turbo_accept confidence",
                                       [](const Request& r) { return turbo_by(r, AcceptRule::kConfidence); }};
constexpr OptionScope kTurboWindow{"monotone turbo with turbo_accept confidence", [](const Request& r) {
                                     return turbo_by(r, AcceptRule::kConfidence) && r.settings.turbo.monotone;
                                   }};
constexpr OptionScope kMonotone{
    "monotone turbo", [](const Request& r) { return is(r, Method::kTurboDiffusion) && r.settings.turbo.monotone; }};

void set_max_tokens(Request& r, Value v) { r.max_tokens = v.integer(); }
void set_draft_frames(Request& r, Value v) { r.settings.draft_frames = v.boolean(); }
void set_scaling_factor(Request& r, Value v) { r.settings.masked.scaling_factor = v.number(); }
void check_boolean(Request& /*request*/, Value v) { v.boolean(); }

void set_stop(Request& r, Value v) {
  r.stop = v.strings();
  const auto unfit = [](const std::string& stop) { return stop.empty() || stop.size() > kMaxStopBytes; };
  if (r.stop.size() > kMaxStopStrings || std::ranges::any_of(r.stop, unfit)) {
    v.refuse(strformat("at most {} strings of 1 to {} bytes", kMaxStopStrings, kMaxStopBytes));
  }
}

void set_sampler(Request& r, Value v) {
  using enum UnmaskRule;
  UnmaskRule& rule = r.settings.masked.rule;
  if (v.folded() == "default") return;
  rule = v.choice<UnmaskRule>({{"native", kNative},
                               {"hf", kNative},
                               {"upstream", kNative},
                               {"confidence_threshold", kNative},
                               {"threshold", kNative},
                               {"fixed", kFixed},
                               {"confidence_threshold_ref", kReference},
                               {"threshold_ref", kReference},
                               {"ref", kReference},
                               {"confidence_threshold_bound", kBound},
                               {"optimized", kBound},
                               {"threshold_bound", kBound},
                               {"bound", kBound},
                               {"cumulative_error", kCumulativeError},
                               {"cumulative", kCumulativeError}});
}

AcceptRule accept_rule(Value v) {
  return v.choice<AcceptRule>({{"entropy_bound", AcceptRule::kEntropyBound},
                               {"confidence_threshold", AcceptRule::kConfidence},
                               {"confidence", AcceptRule::kConfidence}});
}

void set_turbo_threshold(Request& r, Value v) {
  const std::vector<OptionValue> items = v.items();
  if (v.json().is_array() && items.size() != 3) v.refuse("a number, or [early, late, switch step]");
  r.settings.turbo.threshold = {static_cast<float>((items.empty() ? v : items[0]).number()),
                                static_cast<float>((items.empty() ? v : items[1]).number()),
                                items.empty() ? 0 : items[2].within(kFromZero).integer()};
}

// clang-format off
constexpr Option kCommon[] = {
  {"id", kString, "", {}, kAll, "Returned with the result; any JSON value.", [](Request&, Value) {}},
  {"max_tokens", kInteger, "up to the context", kFromZero, kAll,
   "The longest reply, stop token included. For DiffusionGemma, 0 is the checkpoint's.", set_max_tokens},
  {"stop", kStrings, "", {}, kAll, "Text that ends the reply, and is left out of it.", set_stop},
  {"stop_token_ids", kJson, "", {}, kAll, "Tokens that end the reply, besides the checkpoint's.",
   [](Request& r, Value v) { r.extra_stop_tokens = v.tokens(); }},
  {"ignore_eos", kBoolean, "false", {}, kAll, "Go on past the checkpoint's stop tokens.",
   [](Request& r, Value v) { r.ignore_eos = v.boolean(); }},
  {"skip_special_tokens", kBoolean, "true", {}, kAll, "Leave special tokens out of the text.",
   [](Request& r, Value v) { r.skip_special_tokens = v.boolean(); }},
  {"logprobs", kBoolean, "false", {}, kAll, "Report each token's log-probability, before bias, penalties and temperature.",
   [](Request& r, Value v) { r.logprobs = v.boolean(); }},
  {"top_logprobs", kInteger, "0", {0, kMaxAlternatives}, kAll, "Also report this many of the likeliest tokens at each position.",
   [](Request& r, Value v) { r.settings.sampling.top_logprobs = v.integer(); }},
  {"draft_frames", kBoolean, "false", {}, kAll, "Stream the tokens that are not final yet.", set_draft_frames},
  {"prefill_step_size", kInteger, "the device's", kFromOne, kAll, "The most prompt tokens in one pass. It changes no result.",
   [](Request& r, Value v) { r.settings.prefill_step_size = v.integer(); }},
};

constexpr Option kPrompt[] = {
  {"enable_thinking", kBoolean, "the template's", {}, kAll, "Passed to the chat template.",
   [](Request& r, Value v) { r.enable_thinking = v.boolean(); }},
  {"chat_template_kwargs", kJson, "", {}, kAll, "Further variables for the chat template.",
   [](Request&, Value v) { if (!v.json().is_object()) v.refuse("an object"); }},
  {"tools", kJson, "", {}, kAll, "Functions that the model may call, in OpenAI's form.",
   [](Request&, Value v) { if (!v.json().is_array()) v.refuse("a list"); }},
  {"tool_choice", kJson, "auto", {}, kAll,
   R"(auto, none to leave calls in the text, required, or {"type": "function", "function": {"name": ...}}.)",
   [](Request& r, Value v) { r.parse_tool_calls = v.json() != "none"; }},
  {"response_format", kJson, "text", {}, kAll,
   R"({"type": "json_object"}, or {"type": "json_schema", "json_schema": {"schema": ...}}.)",
   [](Request&, Value v) { if (!v.json().is_object()) v.refuse("an object"); }},
  {"trust_control_tokens", kBoolean, "false", {}, kAll,
   "Read control-token text in a user's or tool's message as control tokens, as transformers does.",
   [](Request& r, Value v) { r.trust_control_tokens = v.boolean(); }},
  {"add_special_tokens", kBoolean, "true", {}, kAll, "Let the tokenizer add its tokens, such as BOS, to a raw prompt.",
   [](Request& r, Value v) { r.add_special_tokens = v.boolean(); }},
  {"max_soft_tokens", kInteger, "the checkpoint's", {1, 1120}, kAll, "The most tokens that one image becomes.",
   [](Request& r, Value v) { r.max_image_cells = v.integer(); }},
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

constexpr Option kSpeculation[] = {
  {"draft_kind", kString, "the loaded drafter's, else the checkpoint's own, else ngram", {}, kAll,
   "none, ngram, self, dflash, eagle3 or mtp. It changes no result.",
   [](Request& r, Value v) {
     using enum DraftKind;
     r.draft_kind = v.choice<DraftKind>({{"none", kNone}, {"ngram", kNgram}, {"self", kSelf}, {"dflash", kDflash},
                                         {"eagle3", kEagle3}, {"mtp", kMtp}});
   }},
  {"draft_policy", kString, "auto", {}, kTokenByToken,
   "auto sizes each block by measured cost and acceptance, fixed keeps draft_block_size, and adaptive follows "
   "the rule that the method was published with.",
   [](Request& r, Value v) {
     using enum DraftPolicy;
     r.settings.speculation.policy = v.choice<DraftPolicy>({{"auto", kAuto}, {"fixed", kFixed}, {"adaptive", kAdaptive}});
   }},
  {"draft_block_size", kInteger, "the drafter's", {1, kMaxDraftBlock}, kTokenByToken,
   "The largest block: the drafts and the token before them.",
   [](Request& r, Value v) { r.settings.speculation.block_size = v.integer(); }},
  {"draft_tree_size", kInteger, "auto", {0, kMaxTreeNodes}, kTrees,
   "Verify a tree of this many drafts; 0 is a chain. auto lets draft_policy auto choose by measured cost.",
   [](Request& r, Value v) { if (v.json() != "auto") r.settings.speculation.tree_size = v.integer(); }},
  {"draft_noise", kNumber, "by kind", kShare, kTokenByToken,
   "How much of the model's random draws a drafter adds to its own logits. It changes no result.",
   [](Request& r, Value v) { r.settings.speculation.noise_weight = v.number(); }},
  {"draft_lora", kBoolean, "true", {}, kSelfDraft, "Draft with the checkpoint's LoRA, if it has one.",
   [](Request& r, Value v) { r.settings.speculation.lora = v.boolean(); }},
  {"draft_threshold", kNumber, "0", kShare, kSelfDraft, "Draft in as many passes as it takes to reach this confidence.",
   [](Request& r, Value v) { r.settings.speculation.threshold = v.number(); }},
};

constexpr Option kNemotron[] = {
  {"generation_mode", kString, "linear_speculative", {}, kAll,
   "ar, linear_speculative (the same tokens, sooner) or diffusion.",
   [](Request& r, Value v) {
     using enum GenerationMode;
     r.mode = v.choice<GenerationMode>({{"ar", kAr}, {"linear_speculative", kLinearSpeculative},
                                        {"linear_spec", kLinearSpeculative}, {"diffusion", kDiffusion}, {"dlm", kDiffusion}});
   }},
  {"block_length", kInteger, "32", {1, 1024}, kBlocks, "Tokens per block; at most 32 in speculation.",
   [](Request& r, Value v) { r.settings.masked.block_length = v.integer(); }},
  {"steps", kInteger, "32", kFromOne, kMasked, "The most passes per block; the last one fills every mask.",
   [](Request& r, Value v) { r.settings.masked.steps = v.integer(); }},
  {"sampler", kString, "native", {}, kMasked,
   "Which masks a pass fills: native, fixed, confidence_threshold_ref, confidence_threshold_bound or cumulative_error.", set_sampler},
  {"threshold", kNumber, "0.9", kShare, kMasked, "The confidence that fills a mask. null spreads the masks evenly over the steps.",
   [](Request& r, Value v) { r.settings.masked.threshold = v.is_null() ? std::nullopt : std::optional<float>(v.number()); },
   /*takes_null=*/true},
  {"min_threshold", kNumber, "0.45", kShare, kBoundSampler, "The least confidence that fills a mask by its rank.",
   [](Request& r, Value v) { r.settings.masked.min_threshold = v.number(); }},
  {"sampling_scaling_factor", kNumber, "2 for bound, else 1", kFromZero, kRankSamplers,
   "f in the confidence that rank r needs, 1 - f / (r + 2).", set_scaling_factor},
  {"num_to_transfer", kInteger, "1", kFromOne, kFixedSampler, "The most masks that this sampler fills in a pass.",
   [](Request& r, Value v) { r.settings.masked.num_to_transfer = v.integer(); }},
  {"max_transfer_per_step", kInteger, "", kFromOne, kMasked, "The most masks that any sampler fills in a pass.",
   [](Request& r, Value v) { r.settings.masked.max_transfer = v.integer(); }},
  {"ar_weight", kNumber, "0", kShare, kMasked, "The share of a causal pass's logits in each step, which costs that pass.",
   [](Request& r, Value v) { r.settings.masked.ar_weight = v.number(); }},
  {"eos_early_stop", kBoolean, "true", {}, kMasked, "End at the first settled stop token.",
   [](Request& r, Value v) { r.settings.masked.eos_early_stop = v.boolean(); }},
};

constexpr Option kDiffusionGemma[] = {
  {"max_denoising_steps", kInteger, "the checkpoint's, else 48", {1, 4096}, kDiffusion,
   "The most passes per canvas. For Nemotron it overrides steps.",
   [](Request& r, Value v) { r.settings.masked.steps = r.settings.canvas.steps = v.integer(); }},
  {"diffusion_sampler", kString, "entropy-bound", {}, kStandard, "Which rows a step trusts: entropy-bound or confidence-threshold.",
   [](Request& r, Value v) { r.settings.canvas.rule = accept_rule(v); }},
  {"diffusion_threshold", kNumber, "0.9", kShare, kStandardConfidence, "The probability that reveals a row.",
   [](Request& r, Value v) { r.settings.canvas.threshold = v.number(); }},
  {"entropy_bound", kNumber, "the checkpoint's, else 0.1", kFromZero, kEntropyRule, "The entropy, in nats, that one step may accept.",
   [](Request& r, Value v) { r.settings.canvas.entropy_bound = v.number(); }},
  {"t_max", kNumber, "the checkpoint's, else 0.8", {0.01, 100}, kCanvas, "The denoiser's temperature in the first step.",
   [](Request& r, Value v) { r.settings.canvas.max_temperature = v.number(); }},
  {"t_min", kNumber, "the checkpoint's, else 0.4", {0.01, 100}, kCanvas, "The temperature that the denoiser falls to.",
   [](Request& r, Value v) { r.settings.canvas.min_temperature = v.number(); }},
  {"stability_threshold", kInteger, "the checkpoint's, else 1", kFromZero, kUnfrozen,
   "How many steps a canvas's best tokens must hold before it is done.",
   [](Request& r, Value v) { r.settings.canvas.stable_steps = v.integer(); }},
  {"confidence_threshold", kNumber, "the checkpoint's, else 0.005", kFromZero, kUnfrozen, "The mean entropy that a canvas must fall below before it is done.",
   [](Request& r, Value v) { r.settings.canvas.settled_entropy = v.number(); }},
  {"diffusion_min_canvas_length", kInteger, "64", kFromOne, kCanvas, "The shortest canvas, when few tokens are still allowed.",
   [](Request& r, Value v) { r.settings.canvas.min_length = v.integer(); }},
  {"diffusion_max_canvas_length", kInteger, "256", kFromOne, kCanvas, "The longest canvas, up to the checkpoint's.",
   [](Request& r, Value v) { r.settings.canvas.max_length = v.integer(); }},
  {"diffusion_full_canvas", kBoolean, "false", {}, kCanvas, "Always use the checkpoint's canvas length.",
   [](Request& r, Value v) { r.settings.canvas.full_canvas = v.boolean(); }},
  {"diffusion_unmasking_interval", kInteger, "1", kFromOne, kCanvas, "Steps between draft frames.",
   [](Request& r, Value v) { r.settings.canvas.frame_interval = v.integer(); }},
};

constexpr Option kTurboDenoiser[] = {
  {"diffusion_turbo", kBoolean, "false", {}, kCanvas, "Use the turbo denoiser, which is faster and lossy.",
   [](Request& r, Value v) { r.turbo = v.boolean(); }},
  {"turbo_topk", kInteger, "64", kFromOne, kTurbo, "How many of a row's tokens count toward its entropy and self-conditioning.",
   [](Request& r, Value v) { r.settings.turbo.top_k = v.integer(); }},
  {"turbo_monotone", kBoolean, "true", {}, kTurbo, "Freeze rows once they are accepted.",
   [](Request& r, Value v) { r.settings.turbo.monotone = v.boolean(); }},
  {"turbo_compact", kBoolean, "false", {}, kMonotone, "Run only the rows that are not frozen through the layers.",
   [](Request& r, Value v) { r.settings.turbo.compact = v.boolean(); }},
  {"turbo_steps", kInteger, "", kFromOne, kTurbo, "Accept every row in this step.",
   [](Request& r, Value v) { r.settings.turbo.flush_steps = v.integer(); }},
  {"turbo_accept", kString, "entropy-bound", {}, kTurbo, "Which rows a step accepts: entropy-bound or confidence.",
   [](Request& r, Value v) { r.settings.turbo.rule = accept_rule(v); }},
  {"turbo_threshold", kNumber, "0.9", kShare, kTurboConfidence,
   "The probability that accepts a row; or [early, late, step at which it switches].", set_turbo_threshold},
  {"turbo_quota", kNumber, "0", kShare, kTurboEntropy, "Accept at least this share of the open rows in each step.",
   [](Request& r, Value v) { r.settings.turbo.quota = v.number(); }},
  {"turbo_window", kInteger, "0", kFromZero, kTurboWindow, "Accept only rows this near the first open one; 0 is off.",
   [](Request& r, Value v) { r.settings.turbo.window = v.integer(); }},
  {"turbo_eos_early_stop", kBoolean, "true", {}, kTurbo, "Finish a monotone canvas once all up to a stop token is frozen.",
   [](Request& r, Value v) { r.settings.turbo.eos_early_stop = v.boolean(); }},
  {"turbo_repair", kBoolean, "false", {}, kTurbo, "End each canvas with a pass in which every row may change.",
   [](Request& r, Value v) { r.settings.turbo.repair = v.boolean(); }},
  {"turbo_repeat_guard", kInteger, "16", kFromZero, kTurbo,
   "End the reply at this many equal tokens in a row, even rightful ones such as zeros; 0 is off.",
   [](Request& r, Value v) {
     r.settings.turbo.repeat_guard = v.integer();
     if (v.integer() == 1) v.refuse("0, or at least 2");
   }},
};

// mlx-vlm's names. The switches among them only chose between its kernels.
constexpr Option kUnlisted[] = {
  {"gen_length", kInteger, "", kFromZero, kAll, "", set_max_tokens},
  {"linear_speculative", kBoolean, "", {}, kAll, "", [](Request& r, Value v) { r.linear_speculative = v.boolean(); }},
  {"factor", kNumber, "", kFromZero, kRankSamplers, "", set_scaling_factor},
  {"eos_id", kJson, "", {}, kAll, "", [](Request& r, Value v) { r.settings.stop_tokens = v.tokens(); }},
  {"mask_id", kInteger, "", kFromZero, kAll, "",
   [](Request& r, Value v) { if (v.integer() != r.mask_token) v.refuse("the checkpoint's mask token"); }},
  {"turbo_no_monotone", kBoolean, "", {}, kTurbo, "", [](Request& r, Value v) { r.settings.turbo.monotone &= !v.boolean(); }},
  {"diffusion_show_unmasking", kBoolean, "", {}, kAll, "", set_draft_frames},
  {"diffusion_unmasking_width", kInteger, "", kFromZero, kAll, "", [](Request&, Value v) { v.integer(); }},
  {"head_scoring", kString, "", {}, kAll, "",
   [](Request& r, Value v) {
     r.chunked_head = v.choice<bool>({{"full", false}, {"default", false}, {"full_logits", false}, {"project_full_logits", false},
                     {"chunked", true}, {"chunked_masked", true}});
   }},
  {"transformers_parity", kBoolean, "", {}, kAll, "", [](Request& r, Value v) { r.parity = v.boolean(); }},
  {"diffusion_compile", kBoolean, "", {}, kAll, "", check_boolean},
  {"diffusion_static_cache", kBoolean, "", {}, kAll, "", check_boolean},
};
// clang-format on

constexpr OptionGroup kGroups[] = {{"Reply", kCommon},
                                   {"Prompt", kPrompt},
                                   {"Sampling", kSampling},
                                   {"Speculation", kSpeculation},
                                   {"Nemotron", kNemotron},
                                   {"DiffusionGemma", kDiffusionGemma},
                                   {"Turbo denoiser", kTurboDenoiser},
                                   {"", kUnlisted}};

std::vector<OptionInfo> describe_options() {
  std::vector<OptionInfo> infos;
  for (const OptionGroup& group : kGroups) {
    if (group.title.empty()) continue;
    for (const Option& option : group.options) {
      std::string help(option.help);
      if (!option.scope.needs.empty()) help += strformat(" For {}.", option.scope.needs);
      infos.push_back({std::string(option.name), option.type, std::string(group.title), std::string(option.fallback),
                       option.range.max != 0 ? option.range.text() : "", help});
    }
  }
  return infos;
}

}  // namespace

std::span<const OptionGroup> option_groups() { return kGroups; }

const std::vector<OptionInfo>& request_options() {
  static const std::vector<OptionInfo> infos = describe_options();
  return infos;
}

}  // namespace stretto
