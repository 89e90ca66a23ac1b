// The pre-norm transformer layer of Llama, which Qwen, Mistral, Nemotron and most drafters use too.
#pragma once

#include <optional>
#include <string>

#include "models/layers/layers.h"

namespace stretto {

struct LlamaConfig {
  int layers = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  AttentionShape shape;
  float epsilon = 1e-6F;
  double default_theta = 1e4;
  double default_rotary_share = 1;
  Activation activation = Activation::kSilu;
  SelfAttentionOptions attention;
  const char* attention_module = "self_attn.";
  bool mlp_bias = false;

  // Of the sparse layers, if any.
  int experts = 0;
  int experts_per_token = 0;
  int expert_size = 0;
  int shared_expert_size = 0;
  bool renormalize = true;

  // LLaDA2's, to which each layer adds its own bias. With it, the shared expert has no gate.
  std::optional<SigmoidRouting> sigmoid_routing;

  // Keys that `config` lacks take their value from `defaults`; a size that is 0 there is required.
  static LlamaConfig read(const Config& config, const LlamaConfig& defaults);

  AttentionKind attention_kind(Loader& loader, const Config& config, const KvRule& rule = {}) const;
};

// The second half of a layer: x += mlp(norm(x)), where the MLP is dense or a mixture of experts.
class FeedForward {
 public:
  FeedForward(Loader& loader, const std::string& prefix, const LlamaConfig& config, bool sparse);

  void forward(Pass& pass, const Rows& x) const;

 private:
  float epsilon_;
  int experts_per_token_;
  bool renormalize_;
  DeviceFloats norm_;
  std::optional<Mlp> mlp_;  // The shared expert, in a sparse layer.
  std::unique_ptr<Matrix> router_;
  std::unique_ptr<ExpertBank> experts_;
  std::unique_ptr<Matrix> shared_gate_;
  DeviceFloats expert_bias_;
  SigmoidRouting sigmoid_routing_;
};

// A low-rank addition to a projection: scale * b . (a . x).
struct Lora {
  std::unique_ptr<Matrix> a;
  std::unique_ptr<Matrix> b;
  float scale = 0;
};

struct LlamaLayer {
  LlamaLayer(Loader& loader, const std::string& prefix, const LlamaConfig& config, size_t layer_offset,
             bool sparse = false);

  // `shared` is from AttentionKind::prepare.
  void forward(Pass& pass, const Attention& shared, const Rows& x) const;
  void store_kv(Pass& pass, const Attention& shared, const Rows& x) const;  // That part of `forward` alone.

  float epsilon;
  DeviceFloats input_norm;
  SelfAttention attention;
  Lora draft_lora;  // On o_proj, for the rows of Variant::kDraft; optional.
  FeedForward feed_forward;
};

}  // namespace stretto
