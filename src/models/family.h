// What a family of models declares about how it generates. The layers above read this, and never ask which family
// they have.
#pragma once

#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "base/token.h"

namespace stretto {

class Config;

// The request options that a checkpoint's files set.
struct CheckpointOptions {
  const Config& config;      // config.json.
  const Config& generation;  // generation_config.json; empty if there is none.
  Json& options;             // By option name. It starts with the sampling keys that all families share.
  int max_tokens = 0;        // If positive, what a request's `max_tokens` of 0 stands for.

  // Sets `option` to the value of `key`, if there is one.
  void copy(const Config& from, std::string_view key, std::string_view option);
  void unset(std::string_view option);
};

struct Family {
  // By their ids in the method table (decode/methods.cc). The first is the default.
  std::vector<std::string_view> methods = {"autoregressive"};

  // Whether the model can guess a block of its own next tokens in one pass.
  bool drafts_itself = false;

  // Attention in the prompt: positions fall into aligned blocks of this size, whose rows see each other. 1 is causal.
  int prompt_block = 1;

  // For a checkpoint whose configs name none.
  std::vector<Token> stop_tokens;

  // Adds the defaults that only this family's checkpoints have; may be null.
  void (*read_options)(CheckpointOptions& checkpoint) = nullptr;
};

}  // namespace stretto
