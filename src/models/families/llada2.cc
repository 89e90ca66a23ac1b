#include "models/families/llada2.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/names.h"
#include "models/families/llama_stack.h"

namespace stretto {
namespace {

// Those of LLaDA2-mini.
constexpr LlamaConfig kDefaults{
    .layers = 20,
    .hidden_size = 2048,
    .intermediate_size = 5120,
    .shape = {.heads = 16, .kv_heads = 4},
    .default_theta = 6e5,
    .default_rotary_share = 0.5,
    .attention = {.names = {"query_key_value", "dense", "query_layernorm", "key_layernorm"}},
    .attention_module = "attention.",
    .experts = 256,
    .experts_per_token = 8,
    .expert_size = 512};
constexpr int kVocabSize = 157184;
constexpr Token kMask = 156895;
constexpr Token kPad = 156892;

// 2.0 and 2.1 have the same config, and editing damages 2.0, so only 2.2 edits by default.
void read_options(CheckpointOptions& checkpoint) {
  const bool is_2_2 = checkpoint.config.has("delete_token_id");
  checkpoint.options["threshold"] = is_2_2 ? 0.5 : 0.95;
  if (is_2_2) checkpoint.options["editing_threshold"] = 0;
  checkpoint.copy(checkpoint.config, "block_size", "block_length");
  for (const std::string option : {"block_length", "steps", "threshold", "editing_threshold", "max_post_steps"}) {
    checkpoint.copy(checkpoint.config, "default_diffusion_" + option, option);
  }
  checkpoint.unset("repetition_penalty");  // A denoiser has no penalties.
}

void refuse_variants(const Config& config) {
  if (const auto function = config.get<std::string>("score_function", "sigmoid"); function != "sigmoid") {
    fail("{}: score_function '{}' is not supported; expected sigmoid", config.name(), printable(function));
  }
  for (const char* key : {"norm_head", "use_sliding_window"}) {
    if (config.get<bool>(key, false)) fail("{}: {} is not supported", config.name(), key);
  }
}

// `rotary_dim` says what `partial_rotary_factor` says, and a config may have either or both.
double read_rotary_share(const Config& config, int head_size) {
  const double share = config.get<double>("partial_rotary_factor", kDefaults.default_rotary_share);
  if (!config.has("rotary_dim")) return share;
  const int dimensions = config.size("rotary_dim");
  if (config.has("partial_rotary_factor") && static_cast<int>(head_size * share) != dimensions) {
    fail("{}: rotary_dim is {}, which is not partial_rotary_factor times head_dim", config.name(), dimensions);
  }
  return (dimensions + 0.5) / head_size;  // The product is rounded down.
}

SigmoidRouting read_routing(const Config& config, const LlamaConfig& layers) {
  SigmoidRouting routing{.scale = static_cast<float>(config.get<double>("routed_scaling_factor", 2.5))};
  int candidates = 0;
  if (config.get<int>("expert_capacity", 0) != 0) {
    routing.block_rows = config.size("block_size");
    candidates = routing.block_experts = config.size("expert_capacity");
  } else {
    routing.groups = config.size("n_group", 8);
    routing.top_groups = config.size("topk_group", 4);
    if (layers.experts % routing.groups != 0 || layers.experts < 2 * routing.groups) {
      fail("{}: {} experts do not form n_group = {} equal groups of two or more", config.name(), layers.experts,
           routing.groups);
    }
    candidates = std::min(routing.top_groups, routing.groups + 1) * (layers.experts / routing.groups);
  }
  if (candidates < layers.experts_per_token || candidates > layers.experts) {
    fail("{}: {} must leave from num_experts_per_tok = {} to num_experts = {} experts to choose from", config.name(),
         routing.block_rows > 0 ? "expert_capacity" : "topk_group", layers.experts_per_token, layers.experts);
  }
  return routing;
}

TargetTraits read_traits(const Config& config) {
  const auto token = [&](const char* key, std::optional<Token> fallback = std::nullopt) {
    const Token id = fallback ? config.get<int>(key, *fallback) : config.get<int>(key);
    check_token(config, key, id, config.size("vocab_size", kVocabSize));
    return id;
  };
  TargetTraits traits{.family = {.methods = {"block_diffusion"},
                                 .prompt_block = std::max(2, config.size("block_size", 32)),
                                 .stop_tokens = {config.get<int>("pad_token_id", kPad)},
                                 .read_options = read_options},
                      .vocab_size = kVocabSize,
                      .max_context = 32768,
                      .mask_token = token("mask_token_id", kMask)};
  if (config.has("delete_token_id") || config.has("split_token_id")) {
    traits.delete_token = token("delete_token_id");
    traits.split_token = token("split_token_id");
  }
  return traits;
}

}  // namespace

std::unique_ptr<Target> load_llada2(Loader& loader, const Config& config) {
  refuse_variants(config);
  LlamaStackSpec spec = LlamaStackSpec::read(config, kDefaults);
  LlamaConfig& layers = spec.config;
  layers.default_rotary_share = read_rotary_share(config, layers.shape.head_size);
  layers.attention.qk_norm = config.get<bool>("use_qk_norm", true);
  layers.attention.bias = config.get<bool>("use_qkv_bias", false) || config.get<bool>("use_bias", false);
  spec.traits = read_traits(config);

  if (layers.experts > 0) {
    const int shared = config.get<int>("num_shared_experts", 1);
    if (shared < 0 || shared > 32) fail("{}: num_shared_experts is {}; expected 0 to 32", config.name(), shared);
    layers.shared_expert_size = shared * layers.expert_size;
    layers.renormalize &= layers.experts_per_token > 1;
    layers.sigmoid_routing = read_routing(config, layers);
    spec.traits.routes_by_block = layers.sigmoid_routing->block_rows > 0;
    const int dense_layers = config.get<int>("first_k_dense_replace", 1);
    for (int i = 0; i < layers.layers; ++i) spec.layers[i].sparse = i >= dense_layers;
  }

  const std::string root = loader.weights.has_prefix("language_model.") ? "language_model." : "";  // From MLX.
  spec.prefix = root + "model.";
  spec.head = root + "lm_head";
  spec.embedding = "word_embeddings";
  return std::make_unique<LlamaStack>(loader, config, std::move(spec));
}

}  // namespace stretto
