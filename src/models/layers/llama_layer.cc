#include "models/layers/llama_layer.h"

#include <cmath>

#include "base/error.h"

namespace stretto {

LlamaConfig LlamaConfig::read(const Config& config, const LlamaConfig& defaults) {
  const auto size = [&](std::string_view key, int fallback) {
    return fallback > 0 ? config.size(key, fallback) : config.size(key);
  };
  LlamaConfig result = defaults;
  result.layers = size("num_hidden_layers", defaults.layers);
  result.hidden_size = size("hidden_size", defaults.hidden_size);
  result.epsilon = config.get<double>("rms_norm_eps", defaults.epsilon);
  result.activation = read_activation(config, defaults.activation);

  const int heads = size("num_attention_heads", defaults.shape.heads);
  const int kv_heads = size("num_key_value_heads", defaults.shape.kv_heads > 0 ? defaults.shape.kv_heads : heads);
  const bool has_default = defaults.shape.head_size > 0 && !config.is_null("head_dim");
  const int head_size = size("head_dim", has_default ? defaults.shape.head_size : result.hidden_size / heads);
  result.shape = checked_attention_shape(config, heads, kv_heads, head_size);
  result.attention.input_size = result.attention.output_size = result.hidden_size;
  result.attention.bias = config.get<bool>("attention_bias", false);
  result.mlp_bias = config.get<bool>("mlp_bias", false);
  if (result.attention.bias && result.attention.output_gate) fail("{}: attention_bias is not supported", config.name());

  const char* experts_key = config.has("num_experts") ? "num_experts" : "num_local_experts";
  if (config.get<int>(experts_key, defaults.experts) != 0) {
    if (result.mlp_bias) fail("{}: mlp_bias is not supported with experts", config.name());
    result.experts = size(experts_key, defaults.experts);
    result.experts_per_token = config.has("num_experts_per_tok") || defaults.experts_per_token == 0 ||
                                       defaults.experts_per_token > result.experts
                                   ? checked_experts_per_token(config, "num_experts_per_tok", result.experts)
                                   : defaults.experts_per_token;
    result.expert_size = size("moe_intermediate_size", defaults.expert_size);
    result.shared_expert_size = config.size("shared_expert_intermediate_size", 0);
    result.renormalize = config.get<bool>("norm_topk_prob", defaults.renormalize);
  }
  result.intermediate_size = size("intermediate_size", std::max(defaults.intermediate_size, result.expert_size));
  return result;
}

AttentionKind LlamaConfig::attention_kind(Loader& loader, const Config& config, const KvRule& rule) const {
  Rope rope(loader, read_rope(config, rope_parameters(config), shape.head_size, default_theta, default_rotary_share));
  return {shape, rule, std::move(rope), 1 / std::sqrt(static_cast<float>(shape.head_size)), epsilon};
}

FeedForward::FeedForward(Loader& loader, const std::string& prefix, const LlamaConfig& config, bool sparse)
    : epsilon_(config.epsilon),
      experts_per_token_(config.experts_per_token),
      renormalize_(config.renormalize),
      norm_(loader.norm(prefix + "post_attention_layernorm", config.hidden_size, config.attention.norm_offset)) {
  const std::string mlp = prefix + "mlp.";
  if (!sparse) {
    mlp_.emplace(loader, mlp, config.hidden_size, config.intermediate_size, config.activation, config.mlp_bias);
    return;
  }
  router_ = loader.matrix(mlp + "gate", config.experts, config.hidden_size);
  experts_ = load_experts(loader, mlp, config.experts, config.hidden_size, config.expert_size, config.activation);
  if (config.sigmoid_routing) {
    expert_bias_ = loader.vector(mlp + "gate.expert_bias", config.experts);
    sigmoid_routing_ = *config.sigmoid_routing;
    sigmoid_routing_.bias = expert_bias_;
  }
  if (config.shared_expert_size == 0) return;
  mlp_.emplace(loader, mlp + (config.sigmoid_routing ? "shared_experts." : "shared_expert."), config.hidden_size,
               config.shared_expert_size, config.activation);
  if (!config.sigmoid_routing) shared_gate_ = loader.matrix(mlp + "shared_expert_gate", 1, config.hidden_size);
}

void FeedForward::forward(Pass& pass, const Rows& x) const {
  const Scratch::Scope scope(pass.scratch);
  const Rows u = normed_operand(pass, x, norm_, epsilon_);
  if (!router_) {
    mlp_->forward(pass, u, x, /*accumulate=*/true);
    return;
  }
  const Rows shared = shared_gate_ ? pass.scratch.f32(x.count, x.width) : x;
  mix_experts(pass,
              {.logits = project(pass, u, *router_),
               .top_k = experts_per_token_,
               .renormalize = renormalize_,
               .sigmoid = sigmoid_routing_},
              {.x = u, .bank = experts_.get(), .out = x, .accumulate = true},
              {.mlp = mlp_ ? &*mlp_ : nullptr, .x = u, .out = shared, .accumulate = !shared_gate_});
  if (shared_gate_) {
    const Rows gate = project(pass, u, *shared_gate_);
    pass.backend.gate({.x = shared, .gate = gate, .activation = Activation::kSigmoid, .out = shared});
    pass.backend.combine({.a = x, .b = shared, .out = x});
  }
}

LlamaLayer::LlamaLayer(Loader& loader, const std::string& prefix, const LlamaConfig& config, size_t layer_offset,
                       bool sparse)
    : epsilon(config.epsilon),
      input_norm(loader.norm(prefix + "input_layernorm", config.hidden_size, config.attention.norm_offset)),
      attention(loader, prefix + config.attention_module, config.shape, layer_offset, config.attention),
      feed_forward(loader, prefix, config, sparse) {}

void LlamaLayer::forward(Pass& pass, const Attention& shared, const Rows& x) const {
  const Scratch::Scope scope(pass.scratch);
  const Rows attended = attention.forward(pass, shared, normed_operand(pass, x, input_norm, epsilon));
  attention.o_proj().add_to(pass, attended, x);
  if (const RowRange drafts = pass.range(Variant::kDraft); draft_lora.a && drafts.count > 0) {
    pass.backend.matmul({.x = project_to_operand(pass, drafts.of(attended), *draft_lora.a),
                         .weights = draft_lora.b.get(),
                         .out = drafts.of(x),
                         .accumulate = true,
                         .scale = draft_lora.scale});
  }
  feed_forward.forward(pass, x);
}

void LlamaLayer::store_kv(Pass& pass, const Attention& shared, const Rows& x) const {
  const Scratch::Scope scope(pass.scratch);
  attention.store_kv(pass, shared, attention.project_qkv(pass, normed_operand(pass, x, input_norm, epsilon)));
}

}  // namespace stretto
