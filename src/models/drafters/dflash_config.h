// The config of DFlash and of the drafters that extend it, in z-lab's, DeepSpec's and the speculators layout.
#pragma once

#include <string>
#include <vector>

#include "models/layers/llama_layer.h"
#include "models/target.h"

namespace stretto {

struct DflashConfig {
  std::string prefix;  // Of the tensors' names.
  LlamaConfig layer;
  std::vector<bool> full;  // For each layer; the others slide.
  std::vector<bool> rotates;
  KvRule sliding_rule;  // Each without its page group.
  KvRule full_rule;

  std::vector<int> target_layers;
  int target_layer_shift = 0;  // 1 if those name the layers' outputs, and 0 if their inputs.
  int block_size = 0;          // With the bonus token.
  bool predicts_next = false;
  Token mask_token = kNoToken;

  float embedding_scale = 1;
  float value_scale = 1;
  float logit_scale = 1;
  float soft_cap = 0;

  // DFlash 2. Each part is absent if its sizes are 0.
  int conv_taps = 0;
  int conv_group_size = 0;
  int selector_rank = 0;
  int selector_top_k = 0;

  // DSpark.
  int markov_rank = 0;
  bool confidence_head = false;

  static DflashConfig read(const Config& config, const Weights& weights, const TargetTraits& target);
};

}  // namespace stretto
