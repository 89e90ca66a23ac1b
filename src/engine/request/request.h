// A request, read from JSON through the option table.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "checkpoint/config.h"
#include "decode/settings.h"

namespace stretto {

enum class GenerationMode { kAr, kDiffusion, kLinearSpeculative };

struct Request {
  Settings settings;

  // Choices that `read_request` resolves into the settings.
  std::optional<GenerationMode> mode;
  std::optional<DraftKind> draft_kind;
  std::optional<uint64_t> seed;
  std::optional<int> max_tokens;
  bool linear_speculative = false;
  bool turbo = false;
  bool ignore_eos = false;
  std::vector<Token> extra_stop_tokens;

  // Of the model, for the options that depend on it.
  Token mask_token = kNoToken;
  bool recurrent = false;

  // For the prompt.
  std::optional<bool> enable_thinking;
  bool trust_control_tokens = false;
  bool add_special_tokens = true;
  int max_image_cells = 0;

  // For the reply.
  std::vector<std::string> stop;
  bool skip_special_tokens = true;
  bool logprobs = false;
  bool parse_tool_calls = true;

  // mlx-vlm's kernel switches, which are only echoed in the statistics.
  bool chunked_head = false;
  std::optional<bool> parity;

  bool operator==(const Request&) const = default;
};

// What a loaded model offers, and what its files set as defaults.
struct RequestRules {
  TargetTraits target;
  DraftKind loaded_drafter = DraftKind::kNone;
  Request defaults;
  int checkpoint_max_tokens = 0;  // What DiffusionGemma takes a `max_tokens` of 0 to mean.
};

// `generation` is generation_config.json, or empty. `tokenizer_eos` may be kNoToken.
RequestRules read_request_rules(const Target& target, const DraftModel* drafter, const Config& config,
                                const Config& generation, Token tokenizer_eos);

// Honours or rejects every field but the inputs. `settings.max_tokens` is not yet cut to the context.
Request read_request(const Json& fields, const RequestRules& rules);

// The fields that `read_request` would reject because the request's method has no use for them.
std::vector<std::string_view> inapplicable_options(const Json& fields, const RequestRules& rules);

std::string kind_name(DraftKind kind);              // "plain", "ngram", "self", "dflash", "eagle3" or "mtp".
std::string method_name(const Settings& settings);  // One of those, "diffusion" or "turbo".

}  // namespace stretto
