// The options by which a request gives part of its own reply: pinned text, holes and drafts.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "decode/diffusion/block_diffusion.h"
#include "decode/diffusion/open_block.h"
#include "engine/request/fill_in_middle.h"
#include "engine/request/option_table.h"
#include "engine/request/output_constraint.h"
#include "engine/text_files.h"

namespace stretto {
namespace {

using enum OptionType;
using enum GivenKind;
using Value = const OptionValue&;

constexpr size_t kMaxTextBytes = 1 << 20;  // Tokenizing takes many times a text's size in memory.
constexpr int kSuffixHoleRows = 16;        // OpenAI's default for max_tokens in a completion.

constexpr OptionScope kCanvasModel{"DiffusionGemma's denoisers", [](const Request& r) {
                                     return r.model->target.traits().canvas_length > 0 && !decodes_token_by_token(r);
                                   }};

CanvasPart read_part(Value part, int vocab_size) {
  const Json& json = part.json();
  if (json.is_string()) return {.kind = kPinned, .text = part.string()};
  if (json.is_array()) return {.kind = kSeeded, .tokens = part.tokens()};
  if (json.is_object() && json.size() == 1) {
    const std::string& key = json.begin().key();
    const OptionValue value(key, json.front(), kFromOne, vocab_size);
    if (key == "hole") return {.kind = kHole, .hole_rows = value.integer()};
    if (key == "token_ids") return {.kind = kPinned, .tokens = value.tokens()};
    if (key == "draft" && json.front().is_array()) return {.kind = kSeeded, .tokens = value.tokens()};
    if (key == "draft") return {.kind = kSeeded, .text = value.string()};
  }
  part.refuse(R"(a text, {"hole": N}, {"draft": TEXT} or {"token_ids": [...]})");
}

void set_canvas(Request& r, Value v) {
  if (!v.json().is_array()) v.refuse(R"(a list of parts, such as ["The", {"hole": 2}, " sat."])");
  const int vocab_size = r.model->target.traits().vocab_size;
  std::vector<CanvasPart>& parts = r.canvas.parts;
  size_t bytes = 0;
  for (const Json& item : v.json()) {
    const std::string name = strformat("canvas[{}]", parts.size());
    try {
      parts.push_back(read_part({item.is_array() ? "draft" : "it", item, {}, vocab_size}, vocab_size));
    } catch (const Error& error) {
      reject_field("canvas", "{}: {}", name, error.what());
    }
    if ((bytes += parts.back().text.size()) > kMaxTextBytes) {
      reject_field("canvas", "{}: the canvas has more than {} bytes of text", name, kMaxTextBytes);
    }
  }
}

void set_suffix(Request& r, Value v) {
  r.canvas.suffix = v.string();
  if (r.canvas.suffix.size() > kMaxTextBytes) v.refuse(strformat("at most {} bytes", kMaxTextBytes));
}

void set_seed(Request& r, Value v) { r.canvas.seed = v.tokens(); }

void set_pinned(Request& r, Value v) {
  if (!v.json().is_array()) v.refuse("a list of positions");
  const OptionValue positions = v.within({0, r.canvas.seed.size() - 1.0});
  if (r.canvas.seed.empty() && !v.json().empty()) v.refuse("positions in diffusion_seed_canvas, which is not given");
  for (const OptionValue& item : positions.items()) r.canvas.pinned.push_back(item.integer());
}

// The option that gives rows of the reply, or null if none does.
const char* giving_option(const CanvasInput& input) {
  if (!input.parts.empty()) return "canvas";
  if (!input.seed.empty()) return input.pinned.empty() ? "decoder_input_ids" : "diffusion_seed_canvas";
  return input.suffix.empty() ? nullptr : "suffix";
}

bool can_denoise(const TargetTraits& target) { return target.mask_token != kNoToken || target.canvas_length > 0; }

// Nemotron decodes token by token unless it is asked for something that only its diffusion mode can do.
void prefer_diffusion(Request& r) {
  if (giving_option(r.canvas) != nullptr && r.mode.empty() && can_denoise(r.model->target.traits())) {
    r.mode = kBlockDiffusion.mode;
  }
}

void finish_listed_tokens(Request& r) {
  SamplingSettings& sampling = r.settings.sampling;
  if (sampling.logprob_tokens.empty()) return;
  constexpr std::string_view kField = "logprob_token_ids";
  if (r.settings.prompt_logprobs) reject_field(kField, "{} cannot be used with prompt_logprobs", kField);
  if (const size_t listed = sampling.logprob_tokens.size() + sampling.top_logprobs; listed > kMaxAlternatives) {
    reject_field(kField, "{} and top_logprobs together list {} tokens; the limit is {}", kField, listed,
                 kMaxAlternatives);
  }
  sampling.top_logprobs += static_cast<int>(sampling.logprob_tokens.size());
  r.logprobs = true;
}

void finish(Request& r) {
  finish_listed_tokens(r);
  const CanvasInput& input = r.canvas;
  const TargetTraits& target = r.model->target.traits();
  int& max_tokens = r.settings.max_tokens;
  if (input.read_only) max_tokens = std::min({max_tokens, target.canvas_length, r.settings.canvas.max_length});

  const char* option = giving_option(input);
  if (option == nullptr) return;
  if (!input.parts.empty() + !input.seed.empty() + !input.suffix.empty() > 1) {
    reject_field(option, "only one of canvas, suffix and decoder_input_ids (or diffusion_seed_canvas) may be given");
  }
  if (decodes_token_by_token(r)) {
    if (!input.suffix.empty()) return;
    reject_field(option, "{} needs {}", option,
                 can_denoise(target) ? "generation_mode diffusion"
                                     : "a diffusion model; other models take suffix, if they can fill in the middle");
  }
  if (read_output_constraint(r.input)) {
    reject_field(option, "{} cannot be used with a response_format, or with a tool_choice that forces a call", option);
  }
  if (!input.suffix.empty() && !r.max_tokens) max_tokens = kSuffixHoleRows;
}

// Lays parts end to end, and refuses by its name a part that the request's method cannot honour.
class RowWriter {
 public:
  RowWriter(const Tokenizer& tokenizer, Request& request, std::string_view option)
      : tokenizer_(tokenizer), request_(request), target_(request.model->target.traits()), option_(option) {}

  void add(const CanvasPart& part, std::string_view name) {
    const std::vector<Token> tokens = part.text.empty() ? part.tokens : encode(part, name);
    const int64_t count = part.hole_rows + std::ssize(tokens);
    if (count == 0) return;
    std::vector<GivenRow>& rows = request_.settings.given;
    const int64_t end = std::ssize(rows) + count;
    if (end > target_.max_context) {
      reject_field(option_, "{} ends at token {}, beyond the model's context of {}", name, end, target_.max_context);
    }
    if (option_ == "canvas" && end > request_.settings.max_tokens) {
      reject_field(option_, "{} ends at token {}, but max_tokens is {}", name, end, request_.settings.max_tokens);
    }
    check_method(part.kind, name);
    rows.resize(rows.size() + part.hole_rows);
    for (const Token token : tokens) rows.push_back({part.kind, token});
  }

 private:
  // Control tokens are read as in a user's message.
  std::vector<Token> encode(const CanvasPart& part, std::string_view name) const {
    MarkedText text{part.text};
    if (!request_.input.trust_control_tokens) text.untrusted = {{0, part.text.size()}};
    std::vector<Token> tokens = tokenizer_.encode(text);
    std::string decoded;
    for (const Token token : tokens) {
      if (token >= target_.vocab_size) reject_field(option_, "{} has token {}, which the model lacks", name, token);
      decoded += tokenizer_.bytes(token);
    }
    if (option_ == "canvas" && part.kind == kPinned && decoded != part.text) {
      reject_field(option_, "{} would not come back exactly, since the tokenizer normalizes it; give it in NFC form",
                   name);
    }
    return tokens;
  }

  void check_method(GivenKind kind, std::string_view name) {
    const MaskedSettings& masked = request_.settings.masked;
    if (kind == kSeeded && target_.canvas_length == 0 && !masked.editing_threshold) {
      reject_field(
          option_, "{} is a draft, which needs {}", name,
          is(request_, kBlockDiffusion) ? "editing_threshold" : "a model that edits: DiffusionGemma or LLaDA2.1");
    }
    if (kind == kPinned && has_open_rows_ && moves_rows(masked, target_)) {
      reject_field(
          option_,
          "{} is pinned after rows that this model may insert or delete; set editing_threshold to null to keep "
          "them in place",
          name);
    }
    has_open_rows_ |= kind != kPinned;
  }

  const Tokenizer& tokenizer_;
  Request& request_;
  const TargetTraits& target_;
  std::string_view option_;
  bool has_open_rows_ = false;
};

// People type mask tokens into a prompt and expect them to be filled, but a model fills only its reply. In a message
// such text is only text, which may be what the writer meant.
void check_typed_masks(const Tokenizer& tokenizer, const Request& r, const Prompt& prompt) {
  const TargetTraits& target = r.model->target.traits();
  if (!can_denoise(target) || r.input.token_ids) return;
  const Token mask = target.canvas_length > 0 ? tokenizer.find("<mask>").value_or(kNoToken) : target.mask_token;
  if (mask == kNoToken || !tokenizer.is_special(mask)) return;
  const std::string advice = strformat(
      "the prompt holds {}, which is not filled in there; put the text and its holes in canvas, or use --fill",
      tokenizer.bytes(mask));
  if (r.input.text && !r.settings.prompt_logprobs && std::ranges::count(prompt.tokens, mask) > 0) {
    reject_field("prompt", "{}", advice);
  }
  if (tokenizer.decode(prompt.tokens, /*skip_special_tokens=*/false).find(tokenizer.bytes(mask)) != std::string::npos) {
    warn_once(advice);
  }
}

void prepare(const TextFiles& text, Request& r, Prompt& prompt) {
  check_typed_masks(text.tokenizer, r, prompt);
  const char* option = giving_option(r.canvas);
  if (option == nullptr) return;
  const CanvasInput input = std::exchange(r.canvas, {});
  if (decodes_token_by_token(r)) {
    add_suffix(text.tokenizer, input.suffix, r, prompt);
    return;
  }

  RowWriter writer(text.tokenizer, r, option);
  for (size_t i = 0; i < input.parts.size(); ++i) writer.add(input.parts[i], strformat("canvas[{}]", i));
  std::vector<GivenKind> kinds(input.seed.size(), kSeeded);
  for (const int position : input.pinned) kinds[position] = kPinned;
  for (size_t i = 0; i < kinds.size(); ++i) {
    writer.add({.kind = kinds[i], .tokens = {input.seed[i]}}, strformat("{}[{}]", option, i));
  }
  if (!input.suffix.empty()) {
    // The reply is only the hole: max_tokens cuts it off before the suffix.
    writer.add({.hole_rows = r.settings.max_tokens}, "the hole of max_tokens before suffix");
    writer.add({.kind = kPinned, .text = input.suffix}, "suffix");
  }
}

// clang-format off
constexpr Option kGiven[] = {
  {"canvas", kJson, "", {}, kAll,
   R"(How a diffusion model's reply begins, as a list of parts: "text" to keep, {"hole": N} tokens to fill, and {"draft": "text"} to revise.)",
   set_canvas},
  {"suffix", kString, "", {}, kAll,
   "Text that will follow the reply. A diffusion model writes exactly max_tokens (default 16) before it; other models use their fill-in-the-middle tokens.",
   set_suffix},
  {"logprob_token_ids", kJson, "", {}, kAll, "Report the log-probabilities of these tokens at each position, ahead of any top_logprobs.",
   [](Request& r, Value v) { r.settings.sampling.logprob_tokens = v.tokens(); }},
};

// The names in transformers and vLLM.
constexpr Option kGivenAliases[] = {
  {"decoder_input_ids", kJson, "", {}, kAll, "", set_seed},
  {"diffusion_seed_canvas", kJson, "", {}, kAll, "", set_seed},
  {"diffusion_pinned", kJson, "", {}, kAll, "", set_pinned},
  {"diffusion_read_only", kBoolean, "", {}, kCanvasModel, "", [](Request& r, Value v) { r.canvas.read_only = v.boolean(); }},
  {"diffusion_canvas_length", kInteger, "", kFromOne, kCanvasModel, "",
   [](Request& r, Value v) { r.settings.canvas.min_length = r.settings.canvas.max_length = v.integer(); }},
};
// clang-format on

}  // namespace

extern constinit const OptionGroup kGivenTextOptions{
    "Holes and drafts",
    kGiven,
    kGivenAliases,
    {.before_method = prefer_diffusion, .finish = finish, .prepare = prepare}};

}  // namespace stretto
