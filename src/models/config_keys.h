// Config keys that several families share, read with errors that name the key and what was expected.
#pragma once

#include <string_view>
#include <vector>

#include "backend/attention.h"
#include "backend/ops.h"
#include "base/token.h"
#include "checkpoint/config.h"

namespace stretto {

// `text_config`, or the config itself for a text-only checkpoint.
Config text_config(const Config& config);

// From `hidden_act` or `hidden_activation`.
Activation read_activation(const Config& config, Activation fallback);

// For each layer, whether `layer_types` says full_attention rather than `other`. Without it, every `period`-th is.
std::vector<bool> read_full_layers(const Config& config, int layers, std::string_view other, int period);

AttentionShape checked_attention_shape(const Config& config, int heads, int kv_heads, int head_size);
int checked_experts_per_token(const Config& config, std::string_view key, int experts);
void check_token(const Config& config, std::string_view key, Token token, int vocab_size);

// Refuses a drafter whose dimension `what` is not the target's.
void check_fit(const Config& drafter, std::string_view what, int found, int expected);

}  // namespace stretto
