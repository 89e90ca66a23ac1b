// The options of the diffusion methods.

#include <optional>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/keyed_random.h"
#include "decode/diffusion/block_diffusion.h"
#include "decode/diffusion/canvas_diffusion.h"
#include "decode/diffusion/masked_diffusion.h"
#include "decode/diffusion/open_block.h"
#include "decode/speculative/speculation.h"
#include "engine/request/option_table.h"

namespace stretto {
namespace {

using enum OptionType;
using Value = const OptionValue&;

constexpr int kMaxCanvasSteps = 4096;

const TargetTraits& target_of(const Request& r) { return r.model->target.traits(); }
bool has_canvas(const Request& r) { return target_of(r).canvas_length > 0; }
bool fills_masks(const Request& r) { return is(r, kMaskedDiffusion) || is(r, kBlockDiffusion); }
bool on_canvas(const Request& r) { return is(r, kCanvasDiffusion) || is(r, kTurboDiffusion); }
bool self_drafts(const Request& r) { return r.settings.speculation.kind == DraftKind::kSelf; }
bool unmasks_by(const Request& r, UnmaskRule rule) { return is(r, kMaskedDiffusion) && r.settings.masked.rule == rule; }
bool turbo_by(const Request& r, AcceptRule rule) { return is(r, kTurboDiffusion) && r.settings.turbo.rule == rule; }
bool standard_by(const Request& r, AcceptRule rule) {
  return is(r, kCanvasDiffusion) && r.settings.canvas.rule == rule;
}

constexpr OptionScope kBlocks{"generation_mode diffusion, and draft_kind self",
                              [](const Request& r) { return !is(r, kAutoregressive) || self_drafts(r); }};
constexpr OptionScope kSteps{
    "generation_mode diffusion, except where LLaDA2.2 edits (see max_post_steps)",
    [](const Request& r) { return !is(r, kAutoregressive) && !moves_rows(r.settings.masked, target_of(r)); }};
constexpr OptionScope kThreshold{
    "generation_mode diffusion; DiffusionGemma also needs diffusion_sampler confidence-threshold or turbo_accept "
    "confidence",
    [](const Request& r) {
      return fills_masks(r) || standard_by(r, AcceptRule::kConfidence) || turbo_by(r, AcceptRule::kConfidence);
    }};
constexpr OptionScope kMasks{"generation_mode diffusion in Nemotron, LLaDA2 and SDAR", fills_masks};
constexpr OptionScope kBlockDiffusionOnly{"LLaDA2 and SDAR", [](const Request& r) { return is(r, kBlockDiffusion); }};
constexpr OptionScope kEditing{"LLaDA2 and SDAR with an editing_threshold", [](const Request& r) {
                                 return is(r, kBlockDiffusion) && r.settings.masked.editing_threshold;
                               }};
constexpr OptionScope kMasked{"Nemotron with generation_mode diffusion",
                              [](const Request& r) { return is(r, kMaskedDiffusion); }};
constexpr OptionScope kFixedSampler{"the fixed sampler",
                                    [](const Request& r) { return unmasks_by(r, UnmaskRule::kFixed); }};
constexpr OptionScope kBoundSampler{"the confidence_threshold_bound sampler",
                                    [](const Request& r) { return unmasks_by(r, UnmaskRule::kBound); }};
constexpr OptionScope kRankSamplers{
    "the confidence_threshold_ref and confidence_threshold_bound samplers",
    [](const Request& r) { return unmasks_by(r, UnmaskRule::kReference) || unmasks_by(r, UnmaskRule::kBound); }};
constexpr OptionScope kCanvas{"DiffusionGemma with generation_mode diffusion", on_canvas};
constexpr OptionScope kStandard{"DiffusionGemma's standard denoiser",
                                [](const Request& r) { return is(r, kCanvasDiffusion); }};
constexpr OptionScope kStandardConfidence{"diffusion_sampler confidence-threshold",
                                          [](const Request& r) { return standard_by(r, AcceptRule::kConfidence); }};
constexpr OptionScope kEntropyRule{"DiffusionGemma's entropy-bound rule", [](const Request& r) {
                                     return standard_by(r, AcceptRule::kEntropyBound) ||
                                            turbo_by(r, AcceptRule::kEntropyBound);
                                   }};
constexpr OptionScope kUnfrozen{
    "DiffusionGemma's standard denoiser, and turbo without turbo_monotone",
    [](const Request& r) { return on_canvas(r) && !(is(r, kTurboDiffusion) && r.settings.turbo.monotone); }};
constexpr OptionScope kTurbo{"the turbo denoiser (diffusion_turbo)",
                             [](const Request& r) { return is(r, kTurboDiffusion); }};
constexpr OptionScope kTurboEntropy{"turbo_accept entropy-bound",
                                    [](const Request& r) { return turbo_by(r, AcceptRule::kEntropyBound); }};
constexpr OptionScope kTurboConfidence{"turbo_accept confidence",
                                       [](const Request& r) { return turbo_by(r, AcceptRule::kConfidence); }};
constexpr OptionScope kTurboWindow{"turbo with turbo_monotone and turbo_accept confidence", [](const Request& r) {
                                     return turbo_by(r, AcceptRule::kConfidence) && r.settings.turbo.monotone;
                                   }};
constexpr OptionScope kMonotone{"turbo with turbo_monotone",
                                [](const Request& r) { return is(r, kTurboDiffusion) && r.settings.turbo.monotone; }};

// The three options that every family has. They leave the settings of a canvas alone on a model that has none, so that
// their defaults change nothing there.

void set_block_length(Request& r, Value v) {
  r.settings.masked.block_length = v.integer();
  if (has_canvas(r)) r.settings.canvas.max_length = v.integer();
}

void set_steps(Request& r, Value v) {
  r.settings.masked.steps = v.integer();
  if (has_canvas(r)) r.settings.canvas.steps = v.within({1, kMaxCanvasSteps}).integer();
}

std::optional<float> number_or_null(Value v) { return v.is_null() ? std::nullopt : std::optional<float>(v.number()); }

void set_threshold(Request& r, Value v) {
  const std::optional<float> threshold = r.settings.masked.threshold = number_or_null(v);
  if (!has_canvas(r) || !threshold) return;
  r.settings.canvas.threshold = *threshold;
  r.settings.turbo.threshold = {*threshold, *threshold};
}

int repeat_guard(Value v) {
  if (v.integer() == 1) v.refuse("0, or at least 2");
  return v.integer();
}

void set_repeat_guard(Request& r, Value v) {
  if (!has_canvas(r) && v.integer() == 0) return;  // Off is every other model's default.
  r.settings.canvas.repeat_guard = r.settings.turbo.repeat_guard = repeat_guard(v);
}

void check_mask_token(Request& r, Value v) {
  if (v.integer() != target_of(r).mask_token) v.refuse("the checkpoint's mask token");
}

// DiffusionGemma denoises unless it is given a drafter, which only decoding token by token can use.
void prefer_drafting(Request& r) {
  const bool drafts = r.draft.kind ? *r.draft.kind != DraftKind::kNone : r.model->draft_model != nullptr;
  if (has_canvas(r) && drafts && r.mode.empty() && r.variant.empty()) r.mode = kAutoregressive.mode;
}

void check_blocks(Request& r) {
  const MaskedSettings& masked = r.settings.masked;
  if (const int fixed = target_of(r).family.prompt_block;
      target_of(r).routes_by_block && masked.block_length != fixed) {
    reject_field("block_length", "block_length is {}, but this model routes its experts by blocks of {}",
                 masked.block_length, fixed);
  }
  if (moves_rows(masked, target_of(r)) && masked.max_post_steps == 0) {
    reject_field("max_post_steps",
                 "max_post_steps is 0, but inserting and deleting need at least 1; to turn them off, set "
                 "editing_threshold to null");
  }
}

// The KV of a prompt depends on the length of its blocks.
void salt_with_block_length(const TextFiles& /*text*/, Request& r, Prompt& prompt) {
  if (is(r, kBlockDiffusion)) prompt.cache_salt = mix(mix(prompt.cache_salt) + r.settings.masked.block_length);
}

void set_scaling_factor(Request& r, Value v) { r.settings.masked.scaling_factor = v.number(); }
void check_boolean(Request& /*request*/, Value v) { v.boolean(); }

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
constexpr Option kDiffusion[] = {
  {"generation_mode", kString, "linear_speculative for Nemotron, else the model's own", {}, kAll,
   "ar (token by token), linear_speculative (the same tokens, drafted by the model itself) or diffusion.",
   [](Request& r, Value v) {
     r.mode = v.choice<std::string_view>({{"ar", "ar"}, {"linear_speculative", "linear_speculative"},
                                          {"linear_spec", "linear_speculative"}, {"diffusion", "diffusion"}, {"dlm", "diffusion"}});
   }},
  {"block_length", kInteger, "32; SDAR 4; DiffusionGemma's canvas 256", {1, 1024}, kBlocks,
   "Tokens per block, or at most per canvas; at most 64 in speculation.", set_block_length},
  {"steps", kInteger, "32; DiffusionGemma 48", kFromOne, kSteps, "The most passes that fill a block or a canvas.", set_steps},
  {"threshold", kNumber, "0.9; LLaDA2.0 and 2.1 0.95; LLaDA2.2 0.5; SDAR 0.85", kShare, kThreshold,
   "The confidence that accepts a token. null spreads a block's masks evenly over the steps.", set_threshold, /*takes_null=*/true},
  {"editing_threshold", kNumber, "null; LLaDA2.2 0", kShare, kBlockDiffusionOnly,
   "The confidence above which a pass replaces a token that is already filled; null is off. It suits LLaDA2.1 and 2.2.",
   [](Request& r, Value v) { r.settings.masked.editing_threshold = number_or_null(v); }, /*takes_null=*/true},
  {"max_post_steps", kInteger, "16", {0, 1024}, kEditing, "The most passes that edit a block once its masks are filled.",
   [](Request& r, Value v) { r.settings.masked.max_post_steps = v.integer(); }},
  {"eos_early_stop", kBoolean, "true", {}, kMasks, "End at the first settled stop token.",
   [](Request& r, Value v) { r.settings.ends_at_stop_token = v.boolean(); }},
  {"sampler", kString, "native", {}, kMasked,
   "Which masks a pass fills: native, fixed, confidence_threshold_ref, confidence_threshold_bound or cumulative_error.", set_sampler},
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
};

constexpr Option kDiffusionGemma[] = {
  {"max_denoising_steps", kInteger, "the checkpoint's, else 48", {1, kMaxCanvasSteps}, kSteps, "Another name for steps.",
   [](Request& r, Value v) { r.settings.masked.steps = r.settings.canvas.steps = v.integer(); }},
  {"diffusion_sampler", kString, "entropy-bound", {}, kStandard, "Which rows a step accepts: entropy-bound or confidence-threshold.",
   [](Request& r, Value v) { r.settings.canvas.rule = accept_rule(v); }},
  {"diffusion_threshold", kNumber, "0.9", kShare, kStandardConfidence, "Another name for threshold.",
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
  {"diffusion_max_canvas_length", kInteger, "256", kFromOne, kCanvas, "Another name for block_length.",
   [](Request& r, Value v) { r.settings.canvas.max_length = v.integer(); }},
  {"diffusion_full_canvas", kBoolean, "false", {}, kCanvas, "Always use the checkpoint's canvas length.",
   [](Request& r, Value v) { r.settings.canvas.full_canvas = v.boolean(); }},
  {"repeat_guard", kInteger, "0; turbo 16", kFromZero, kCanvas,
   "End the reply at this many equal tokens in a row, even rightful ones such as zeros; 0 is off.", set_repeat_guard},
  {"diffusion_unmasking_interval", kInteger, "1", kFromOne, kCanvas, "Steps between draft frames.",
   [](Request& r, Value v) { r.settings.canvas.frame_interval = v.integer(); }},
};

constexpr Option kTurboDenoiser[] = {
  {"diffusion_turbo", kBoolean, "false", {}, kCanvas, "Use the turbo denoiser, which is faster and lossy.",
   [](Request& r, Value v) { r.variant = v.boolean() ? kTurboDiffusion.variant : ""; }},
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
   "Another name for threshold, which also takes [early, late, step at which it switches].", set_turbo_threshold},
  {"turbo_quota", kNumber, "0", kShare, kTurboEntropy, "Accept at least this share of the open rows in each step.",
   [](Request& r, Value v) { r.settings.turbo.quota = v.number(); }},
  {"turbo_window", kInteger, "0", kFromZero, kTurboWindow, "Accept only rows this near the first open one; 0 is off.",
   [](Request& r, Value v) { r.settings.turbo.window = v.integer(); }},
  {"turbo_eos_early_stop", kBoolean, "true", {}, kTurbo, "Finish a monotone canvas once all up to a stop token is frozen.",
   [](Request& r, Value v) { r.settings.turbo.eos_early_stop = v.boolean(); }},
  {"turbo_repair", kBoolean, "false", {}, kTurbo, "End each canvas with a pass in which every row may change.",
   [](Request& r, Value v) { r.settings.turbo.repair = v.boolean(); }},
  {"turbo_repeat_guard", kInteger, "16", kFromZero, kTurbo, "Another name for repeat_guard.",
   [](Request& r, Value v) { r.settings.turbo.repeat_guard = repeat_guard(v); }},
};

// The names in mlx-vlm, transformers and vLLM. The switches among them only chose between mlx-vlm's kernels.
constexpr Option kTurboAliases[] = {
  {"factor", kNumber, "", kFromZero, kRankSamplers, "", set_scaling_factor},
  {"mask_id", kInteger, "", kFromZero, kAll, "", check_mask_token},
  {"mask_token_id", kInteger, "", kFromZero, kAll, "", check_mask_token},
  {"diffusion_max_steps", kInteger, "", kFromOne, kSteps, "", set_steps},
  {"turbo_no_monotone", kBoolean, "", {}, kTurbo, "", [](Request& r, Value v) { r.settings.turbo.monotone &= !v.boolean(); }},
  {"diffusion_unmasking_width", kInteger, "", kFromZero, kAll, "", [](Request&, Value v) { v.integer(); }},
  {"head_scoring", kString, "", {}, kAll, "",
   [](Request& r, Value v) {
     r.settings.masked.chunked_head = v.choice<bool>({{"full", false}, {"default", false}, {"full_logits", false}, {"project_full_logits", false},
                     {"chunked", true}, {"chunked_masked", true}});
   }},
  {"transformers_parity", kBoolean, "", {}, kAll, "", [](Request& r, Value v) { r.settings.masked.parity = v.boolean(); }},
  {"diffusion_compile", kBoolean, "", {}, kAll, "", check_boolean},
  {"diffusion_static_cache", kBoolean, "", {}, kAll, "", check_boolean},
};
// clang-format on

}  // namespace

constinit const OptionGroup kMaskedOptions{
    "Diffusion",
    kDiffusion,
    {},
    {.before_method = prefer_drafting, .finish = check_blocks, .prepare = salt_with_block_length}};
constinit const OptionGroup kCanvasOptions{"DiffusionGemma", kDiffusionGemma};
constinit const OptionGroup kTurboOptions{"Turbo denoiser", kTurboDenoiser, kTurboAliases};

}  // namespace stretto
