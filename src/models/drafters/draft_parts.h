// What DFlash and EAGLE-3 have in common: scattered config keys, tapped layers, and a vocabulary that may be their own
// or the target's.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/layers/llama_layer.h"
#include "models/target.h"

namespace stretto {

// `transformer_layer_config` in the speculators layout, or else the config itself.
Config drafter_layer_config(const Config& config);

// Trainers differ on where they write a setting: in `dflash_config` or `eagle_config`, beside the layer's sizes, or at
// the top. This is the first of those that has `key`, or else the top.
Config holder_of(const Config& config, std::string_view key);

template <class T>
std::optional<T> find_setting(const Config& config, std::string_view key) {
  return holder_of(config, key).find<T>(key);
}

// Refuses a switch that is not at `supported`. Verification would hide the wrong drafts that ignoring it gives.
void require_setting(const Config& config, std::string_view key, bool supported);

// Whether one of the config's `architectures` contains `part`.
bool names_architecture(const Config& config, std::string_view part);

// As LlamaConfig::attention_kind, with the drafter's choice of which dimensions RoPE pairs.
AttentionKind drafter_attention_kind(Loader& loader, const Config& config, const LlamaConfig& layer,
                                     const KvRule& rule = {});

// Taps the residual stream that enters each layer in `ids` plus `shift`, and returns the width of the features.
int tap_layers(Target& target, const Config& config, std::vector<int> ids, int shift);

class DraftVocabulary {
 public:
  DraftVocabulary(Loader& loader, const std::string& prefix, const Config& config, int hidden_size,
                  const Target& target, bool own_head);

  const Matrix& embedding() const { return embedding_ ? *embedding_ : target_.embedding(); }
  Scoring head() const { return {.head = head_ ? head_.get() : &target_.head(), .token_ids = token_ids_}; }

 private:
  const Target& target_;
  std::unique_ptr<Matrix> embedding_;
  std::unique_ptr<Matrix> head_;
  Buffer token_memory_;
  DeviceSpan<const Token> token_ids_;  // Of a reduced head's rows.
};

}  // namespace stretto
