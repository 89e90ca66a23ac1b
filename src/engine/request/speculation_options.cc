// The options of speculative decoding, and the choice of a drafter.

#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "decode/speculative/speculation.h"
#include "engine/request/option_table.h"
#include "engine/text_files.h"

namespace stretto {
namespace {

using enum OptionType;
using Value = const OptionValue&;

constexpr OptionScope kSelfDraft{"Nemotron's linear_speculative mode", [](const Request& r) {
                                   return r.settings.speculation.kind == DraftKind::kSelf &&
                                          r.model->target.traits().mask_token != kNoToken;
                                 }};

bool is_recurrent(const Request& r) { return r.model->target.cache_layout().state_bytes > 0; }

constexpr OptionScope kTrees{
    "DFlash, DFlash 2 and DSpark on a model without recurrent layers", [](const Request& r) {
      const SpeculationSettings& settings = r.settings.speculation;
      return settings.tree_size == 0 ||
             (find_kind(settings.kind).needs_model && r.model->draft_model->traits().gives_trees && !is_recurrent(r));
    }};

DraftKind read_kind(Value v) {
  std::vector<std::string> names;
  for (const DrafterKind& kind : drafter_kinds()) {
    if (kind.name == v.folded()) return kind.kind;
    names.emplace_back(kind.name);
  }
  v.refuse("one of " + join(names, ", "));
}

// A string, or OpenAI's {"type": "content", "content": ...} with a string or text parts.
std::string read_prediction(Value v) {
  constexpr std::string_view kExpected = R"(a string, or {"type": "content", "content": a string or text parts})";
  if (v.json().is_string()) return v.string();
  const Json& content = member(v.json(), "content");
  if (member(v.json(), "type") != "content" || !(content.is_string() || content.is_array())) v.refuse(kExpected);
  if (content.is_string()) return content.get<std::string>();
  std::string text;
  for (const Json& part : content) {
    if (member(part, "type") != "text" || !member(part, "text").is_string()) v.refuse(kExpected);
    text += member(part, "text").get_ref<const std::string&>();
  }
  return text;
}

// A tokenizer may have more ids than its model has rows, and a draft must be one that the model can run.
void tokenize_prediction(const TextFiles& text, Request& r, Prompt& /*prompt*/) {
  if (r.draft.prediction.empty() || !is(r, kAutoregressive)) return;
  std::vector<Token> tokens =
      text.tokenizer.encode(std::exchange(r.draft.prediction, {}), /*add_special_tokens=*/false);
  std::erase_if(tokens, [&](Token token) { return token >= r.model->target.traits().vocab_size; });
  r.settings.speculation.prediction = std::make_shared<const std::vector<Token>>(std::move(tokens));
}

// The mode linear_speculative is ar, with the model as its own drafter.
void resolve_mode(Request& r) {
  r.draft.linear_speculative = r.mode == "linear_speculative" || (r.draft.linear_speculative && r.mode != "ar");
  if (!r.draft.linear_speculative) return;
  if (!r.model->target.traits().family.drafts_itself) {
    reject_field("generation_mode",
                 "generation_mode: linear_speculative needs a model that can draft for itself, such as Nemotron");
  }
  r.mode = kAutoregressive.mode;
}

DraftKind default_kind(const Request& r) {
  if (r.draft.linear_speculative) return DraftKind::kSelf;
  if (r.model->draft_model != nullptr) return r.model->draft_model->traits().kind;
  if (r.mode == kAutoregressive.mode) return DraftKind::kNone;
  return r.model->target.traits().family.drafts_itself ? DraftKind::kSelf : DraftKind::kNgram;
}

void resolve_drafter(Request& r) {
  constexpr std::string_view kField = "draft_kind";
  if (!is(r, kAutoregressive)) {
    // OpenAI's clients send a prediction as a hint to any model, so it is no reason to refuse the request.
    if (!r.draft.prediction.empty()) {
      warn_once("prediction has no effect on diffusion, which verifies no drafts; give the text as canvas instead");
    }
    if (r.draft.kind.value_or(DraftKind::kNone) == DraftKind::kNone) return;
    reject_field(kField, "draft_kind needs generation_mode ar, since diffusion verifies no drafts");
  }
  const DraftKind kind = r.settings.speculation.kind = r.draft.kind.value_or(default_kind(r));
  const DraftModel* loaded = r.model->draft_model;
  if (r.draft.linear_speculative && kind != DraftKind::kSelf) {
    reject_field(kField,
                 "draft_kind must be self in the linear_speculative mode; use generation_mode ar with other kinds");
  }
  if (kind == DraftKind::kSelf && !r.model->target.traits().family.drafts_itself) {
    reject_field(kField, "draft_kind self needs Nemotron or DiffusionGemma");
  }
  if (find_kind(kind).needs_model && (loaded == nullptr || kind != loaded->traits().kind)) {
    reject_field(kField, "draft_kind {} needs a draft model of that kind, and none is loaded", kind_name(kind));
  }
  if (const int length = r.settings.masked.block_length; kind == DraftKind::kSelf && length > kMaxDraftBlock) {
    reject_field("block_length", "block_length is {}; speculation takes at most {}", length, kMaxDraftBlock);
  }
  SpeculationSettings& settings = r.settings.speculation;
  if (is_recurrent(r) && settings.block_size > kMaxTentativeRows) {
    reject_field("draft_block_size", "draft_block_size is {}; a model with recurrent layers verifies at most {}",
                 settings.block_size, kMaxTentativeRows);
  }
  // Only the auto policy can tell which of two sources is the faster one for a round.
  settings.with_lookup =
      !r.draft.kind && settings.policy == DraftPolicy::kAuto && kind != DraftKind::kNone && kind != DraftKind::kNgram;
}

// clang-format off
constexpr Option kSpeculation[] = {
  {"draft_kind", kString, "the loaded drafter's or the checkpoint's own, with lookup beside it; else ngram", {}, kAll,
   "none, ngram, self, model, dflash, dflash2, dspark, eagle3 or mtp. It changes no result.",
   [](Request& r, Value v) { r.draft.kind = read_kind(v); }},
  {"prediction", kString, "none", {}, kAll,
   "Text that the reply is expected to resemble, such as a file to be edited, as a source of drafts. It also takes "
   "OpenAI's object. It changes no result, and diffusion has no use for it.",
   [](Request& r, Value v) { r.draft.prediction = read_prediction(v); }},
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

// mlx-vlm's names.
constexpr Option kDraftAliases[] = {
  {"linear_speculative", kBoolean, "", {}, kAll, "", [](Request& r, Value v) { r.draft.linear_speculative = v.boolean(); }},
};
// clang-format on

}  // namespace

constinit const OptionGroup kSpeculationOptions{
    "Speculation",
    kSpeculation,
    kDraftAliases,
    {.before_method = resolve_mode, .after_method = resolve_drafter, .prepare = tokenize_prediction}};

}  // namespace stretto
