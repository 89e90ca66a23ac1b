// What DFlash and EAGLE-3 have in common: tapped layers, and a vocabulary that may be their own or the target's.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "models/layers/layers.h"
#include "models/target.h"

namespace stretto {

// `transformer_layer_config` in the speculators layout, or else the config itself.
Config drafter_layer_config(const Config& config);

// Taps the stream that enters each layer in `ids` plus `shift`, and returns the width of the features.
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
