// The layer of Gemma 4, which DiffusionGemma and Gemma's assistant drafter use too.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "models/layers/layers.h"
#include "models/target.h"

namespace stretto {

struct GemmaConfig {
  int layers = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  float epsilon = 0;
  float soft_cap = 0;
  Activation activation = Activation::kGeluTanh;

  std::vector<bool> full;  // For each layer; the others slide.
  int window = 0;
  AttentionShape sliding_shape;
  AttentionShape full_shape;
  bool k_is_v = false;    // In the full layers.
  int shared_layers = 0;  // The last ones, which read the keys of earlier layers.
  bool double_wide_mlp = false;

  int experts = 0;
  int experts_per_token = 0;
  int expert_size = 0;
  int per_layer_input_size = 0;

  // DiffusionGemma's config lacks the switches for what it always has: experts, and full layers without v_proj.
  static GemmaConfig read(const Config& text, bool diffusion = false);

  // Its RoPE and shape, with the rest of `rule` as given.
  AttentionKind attention_kind(Loader& loader, const Config& text, bool sliding, KvRule rule) const;
};

class GemmaLayer {
 public:
  GemmaLayer(Loader& loader, const std::string& prefix, const GemmaConfig& config, int index, size_t layer_offset);

  // DiffusionGemma stores the scalar of its decoder with the layer, and that of its encoder elsewhere.
  void set_encoder_scalar(float scalar) { base_scalar_ = scalar; }

  // `shared` is from AttentionKind::prepare. `per_layer_input` is this layer's slice, where the model has them.
  void forward(Pass& pass, const Attention& shared, const Rows& x, const Rows& per_layer_input = {}) const;
  void store_kv(Pass& pass, const Attention& shared, const Rows& x) const;  // That part of `forward` alone.

 private:
  struct ExpertBranch {
    int top_k = 0;
    DeviceFloats dense_post_norm;
    DeviceFloats router_norm;
    std::unique_ptr<Matrix> router;
    DeviceFloats expert_scale;
    DeviceFloats pre_norm;
    std::unique_ptr<ExpertBank> bank;
    DeviceFloats post_norm;
  };

  struct PerLayerBranch {
    std::unique_ptr<Matrix> gate;
    std::unique_ptr<Matrix> projection;
    DeviceFloats post_norm;
  };

  void run_both_branches(Pass& pass, const Rows& x, const Rows& dense_input, const Rows& out) const;
  void add_normed(Pass& pass, const Rows& x, const Rows& branch, const Rows& norm, bool ends_layer) const;

  float epsilon_;
  Activation activation_;
  DeviceFloats input_norm_;
  SelfAttention attention_;
  DeviceFloats post_attention_norm_;
  DeviceFloats pre_feedforward_norm_;
  Mlp mlp_;
  std::optional<ExpertBranch> experts_;
  DeviceFloats post_feedforward_norm_;
  std::optional<PerLayerBranch> per_layer_;
  float base_scalar_;
  float decoder_scalar_;
};

}  // namespace stretto
