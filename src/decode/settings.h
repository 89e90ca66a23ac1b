// A request's options, checked and with every default resolved. The option table in src/engine fills these in.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "base/token.h"
#include "decode/diffusion/settings.h"
#include "decode/speculative/settings.h"

namespace stretto {

struct Method;
const Method& default_method();

struct SamplingSettings {
  float temperature = 0;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::pair<Token, float>> logit_bias;
  std::vector<Token> suppressed;        // By the checkpoint: never picked.
  std::vector<Token> suppressed_first;  // Likewise, but only as the first token of the reply.
  uint64_t seed = 0;
  int top_logprobs = 0;               // How many tokens are listed at each position,
  std::vector<Token> logprob_tokens;  // of which these come first, and then the likeliest.

  bool operator==(const SamplingSettings&) const = default;
};

struct Settings {
  const Method* method = &default_method();
  int max_tokens = 0;
  std::vector<Token> stop_tokens;
  bool ends_at_stop_token = true;      // Otherwise a stop token counts only as the very last token.
  std::optional<int> prompt_logprobs;  // If set, the prompt is scored, with this many alternatives for each token.
  int prefill_step_size = std::numeric_limits<int>::max();
  bool draft_frames = false;

  SamplingSettings sampling;
  SpeculationSettings speculation;
  MaskedSettings masked;
  CanvasSettings canvas;
  TurboSettings turbo;
  std::vector<GivenRow> given;  // From the reply's first position on. They may reach past `max_tokens`.

  bool operator==(const Settings&) const = default;
};

}  // namespace stretto
