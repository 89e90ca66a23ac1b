#include "models/layers/gemma_layer.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace stretto {
namespace {

constexpr std::string_view kDefaultRope =
    R"({"sliding_attention": {}, "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}})";

// Recent transformers writes the full layers' sizes as overrides by layer index, in place of the `global_` keys.
Config full_layer_overrides(const Config& text, const std::vector<bool>& full) {
  const Config all = text.child("per_layer_config");
  const auto first = std::ranges::find(full, true) - full.begin();
  for (int digits = 1; digits <= 3; ++digits) {
    if (const std::string key = strformat("{:0{}}", first, digits); all.has(key)) return all.child(key);
  }
  return {};
}

bool shares_kv(const GemmaConfig& config, int layer) { return layer >= config.layers - config.shared_layers; }

}  // namespace

GemmaConfig GemmaConfig::read(const Config& text, bool diffusion) {
  GemmaConfig config;
  config.layers = text.size("num_hidden_layers");
  config.hidden_size = text.size("hidden_size");
  config.intermediate_size = text.size("intermediate_size");
  config.epsilon = text.get<double>("rms_norm_eps", 1e-6);
  config.soft_cap = text.get<double>("final_logit_softcapping", diffusion ? 30 : 0);
  config.activation = read_activation(text, Activation::kGeluTanh);
  if (text.get<bool>("attention_bias", false)) fail("{}: attention_bias is not supported", text.name());
  if (text.get<std::string>("use_bidirectional_attention", "vision") != "vision") {
    fail("{}: use_bidirectional_attention is supported only as null or vision", text.name());
  }

  config.full = read_full_layers(text, config.layers, "sliding_attention", 6);
  if (!text.has("layer_types")) config.full.back() = true;
  config.window = text.size("sliding_window");
  config.k_is_v = text.get<bool>("attention_k_eq_v", diffusion);
  const int heads = text.size("num_attention_heads");
  const int kv_heads = text.size("num_key_value_heads");
  config.sliding_shape = checked_attention_shape(text, heads, kv_heads, text.size("head_dim", 256));
  const Config overrides = full_layer_overrides(text, config.full);
  const int full_kv_heads = config.k_is_v ? text.size("num_global_key_value_heads", kv_heads) : kv_heads;
  const int full_head_size = text.has("per_layer_config") ? config.sliding_shape.head_size : 512;
  config.full_shape = checked_attention_shape(text, heads, overrides.size("num_key_value_heads", full_kv_heads),
                                              overrides.size("head_dim", text.size("global_head_dim", full_head_size)));
  config.shared_layers = text.get<int>("num_kv_shared_layers", 0);
  if (config.shared_layers < 0 || config.shared_layers > config.layers) {
    fail("{}: num_kv_shared_layers is {} of {} layers", text.name(), config.shared_layers, config.layers);
  }
  config.double_wide_mlp = text.get<bool>("use_double_wide_mlp", false) && config.shared_layers < config.layers;

  if (text.get<bool>("enable_moe_block", diffusion)) {
    config.experts = text.size("num_experts");
    config.experts_per_token = checked_experts_per_token(text, "top_k_experts", config.experts);
    config.expert_size =
        text.size(text.has("expert_intermediate_size") ? "expert_intermediate_size" : "moe_intermediate_size");
  }
  if (text.get<int>("hidden_size_per_layer_input", 0) != 0) {
    config.per_layer_input_size = text.size("hidden_size_per_layer_input");
  }
  return config;
}

AttentionKind GemmaConfig::attention_kind(Loader& loader, const Config& text, bool sliding, KvRule rule) const {
  const AttentionShape& shape = sliding ? sliding_shape : full_shape;
  const char* name = sliding ? "sliding_attention" : "full_attention";
  const Config all = text.has("rope_parameters") ? text.child("rope_parameters") : Config::parse(kDefaultRope, "");
  if (!all.has(name)) fail("{}: rope_parameters.{} is missing", text.name(), name);
  const Config parameters = all.child(name);
  rule.window = sliding ? window : 0;
  return {shape, rule, Rope(loader, read_rope(text, parameters, shape.head_size, sliding ? 1e4 : 1e6)), 1, epsilon};
}

GemmaLayer::GemmaLayer(Loader& loader, const std::string& prefix, const GemmaConfig& config, int index,
                       size_t layer_offset)
    : epsilon_(config.epsilon),
      activation_(config.activation),
      input_norm_(loader.norm(prefix + "input_layernorm", config.hidden_size)),
      attention_(loader, prefix + "self_attn.", config.full[index] ? config.full_shape : config.sliding_shape,
                 layer_offset,
                 {.input_size = config.hidden_size,
                  .output_size = config.hidden_size,
                  .qk_norm = true,
                  .own_kv = !shares_kv(config, index),
                  .k_is_v = config.k_is_v && config.full[index],
                  .normalize_v = true}),
      post_attention_norm_(loader.norm(prefix + "post_attention_layernorm", config.hidden_size)),
      pre_feedforward_norm_(loader.norm(prefix + "pre_feedforward_layernorm", config.hidden_size)),
      mlp_(loader, prefix + "mlp.", config.hidden_size,
           config.intermediate_size * (config.double_wide_mlp && shares_kv(config, index) ? 2 : 1), activation_),
      post_feedforward_norm_(loader.norm(prefix + "post_feedforward_layernorm", config.hidden_size)),
      base_scalar_(loader.scalar(prefix + "layer_scalar")),
      decoder_scalar_(base_scalar_) {
  const int width = config.hidden_size;
  if (config.experts > 0) {
    experts_ = {config.experts_per_token,
                loader.norm(prefix + "post_feedforward_layernorm_1", width),
                loader.vector(prefix + "router.scale", width),
                loader.matrix(prefix + "router.proj", config.experts, width),
                loader.vector(prefix + "router.per_expert_scale", config.experts),
                loader.norm(prefix + "pre_feedforward_layernorm_2", width),
                load_experts(loader, prefix, config.experts, width, config.expert_size, activation_),
                loader.norm(prefix + "post_feedforward_layernorm_2", width)};
  }
  if (config.per_layer_input_size > 0) {
    per_layer_ = {loader.matrix(prefix + "per_layer_input_gate", config.per_layer_input_size, width),
                  loader.matrix(prefix + "per_layer_projection", width, config.per_layer_input_size),
                  loader.norm(prefix + "post_per_layer_input_norm", width)};
  }
  if (shares_kv(config, index)) {
    loader.weights.skip([&](std::string_view tensor) {
      return tensor.starts_with(prefix + "self_attn.k_") || tensor.starts_with(prefix + "self_attn.v_");
    });
  }
}

void GemmaLayer::forward(Pass& pass, const Attention& shared, const Rows& x, const Rows& per_layer_input) const {
  const Scratch::Scope scope(pass.scratch);
  const Rows attended = attention_.forward(pass, shared, normed_operand(pass, x, input_norm_, epsilon_));
  const Rows branch = attention_.o_proj().forward(pass, attended);
  add_normed(pass, x, branch, post_attention_norm_, /*ends_layer=*/false);

  const Rows dense_input = normed_operand(pass, x, pre_feedforward_norm_, epsilon_);
  if (experts_) {
    run_both_branches(pass, x, dense_input, branch);
  } else {
    mlp_.forward(pass, dense_input, branch, /*accumulate=*/false);
  }
  add_normed(pass, x, branch, post_feedforward_norm_, /*ends_layer=*/!per_layer_);

  if (per_layer_) {
    const Rows gate = project(pass, to_operand(pass, x), *per_layer_->gate);
    const Rows gated = pass.scratch.operand(x.count, gate.width);
    pass.backend.gate({.x = per_layer_input, .gate = gate, .activation = activation_, .out = gated});
    add_normed(pass, x, project(pass, gated, *per_layer_->projection), per_layer_->post_norm, /*ends_layer=*/true);
  }
}

void GemmaLayer::store_kv(Pass& pass, const Attention& shared, const Rows& x) const {
  const Scratch::Scope scope(pass.scratch);
  attention_.store_kv(pass, shared, attention_.project_qkv(pass, normed_operand(pass, x, input_norm_, epsilon_)));
}

// out = the dense MLP plus the experts, each under its own norm. Norms stand together so that a GPU can fuse them.
void GemmaLayer::run_both_branches(Pass& pass, const Rows& x, const Rows& dense_input, const Rows& out) const {
  const Rows router_input = normed_operand(pass, x, experts_->router_norm, epsilon_);
  const Rows expert_input = normed_operand(pass, x, experts_->pre_norm, epsilon_);
  const Rows logits = pass.scratch.f32(x.count, experts_->router->outputs());
  pass.backend.matmul({.x = router_input,
                       .weights = experts_->router.get(),
                       .out = logits,
                       .scale = 1 / std::sqrt(static_cast<float>(x.width))});
  const Rows sparse = pass.scratch.f32(x.count, x.width);
  mix_experts(pass, {.logits = logits, .top_k = experts_->top_k, .expert_scale = experts_->expert_scale},
              {.x = expert_input, .bank = experts_->bank.get(), .out = sparse},
              {.mlp = &mlp_, .x = dense_input, .out = out});
  pass.backend.norm({.x = out, .weight = experts_->dense_post_norm, .epsilon = epsilon_, .out = out});
  pass.backend.norm({.x = sparse, .weight = experts_->post_norm, .epsilon = epsilon_, .out = out, .residual = out});
}

// x += norm(branch), and at the end of the layer x *= the scalar of each row's variant.
void GemmaLayer::add_normed(Pass& pass, const Rows& x, const Rows& branch, const Rows& norm, bool ends_layer) const {
  const auto add = [&](RowRange range, float scale) {
    const Rows part = range.of(x);
    pass.backend.norm(
        {.x = range.of(branch), .weight = norm, .epsilon = epsilon_, .out = part, .residual = part, .scale = scale});
  };
  if (ends_layer) {
    add(pass.range(Variant::kBase), base_scalar_);
    add(pass.range(Variant::kDecoder), decoder_scalar_);
  } else {
    add(pass.all(), 1);
  }
}

}  // namespace stretto
