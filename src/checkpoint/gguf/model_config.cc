// From GGUF's metadata to the config.json that llama.cpp's converter made it from.
#include <algorithm>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/floats.h"
#include "base/json.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/names.h"

namespace stretto::gguf {
namespace {

constexpr int kMaxLayers = 1024;
constexpr int kMaxHeadSize = 1024;

class ConfigBuilder {
 public:
  explicit ConfigBuilder(const Header& header)
      : header_(header),
        metadata_(header.metadata),
        architecture_(metadata_.get<std::string>("general.architecture")) {}

  Config build() && {
    using Describe = void (ConfigBuilder::*)();
    constexpr std::pair<std::string_view, Describe> kArchitectures[] = {
        {"llama", &ConfigBuilder::llama},     {"mistral3", &ConfigBuilder::mistral3},
        {"smollm3", &ConfigBuilder::smollm3}, {"qwen2", &ConfigBuilder::qwen},
        {"qwen3", &ConfigBuilder::qwen},      {"qwen3moe", &ConfigBuilder::qwen},
        {"qwen35", &ConfigBuilder::qwen3_5},  {"qwen35moe", &ConfigBuilder::qwen3_5},
        {"gemma4", &ConfigBuilder::gemma4},   {"gemma4-assistant", &ConfigBuilder::gemma4_assistant},
        {"eagle3", &ConfigBuilder::eagle3},   {"dflash", &ConfigBuilder::dflash}};
    if (const auto kind = metadata_.get<std::string>("general.type", "model"); kind != "model") {
      fail("{} is not a model: its general.type is '{}'", metadata_.name(), printable(kind));
    }
    std::vector<std::string> names;
    for (const auto& [name, describe] : kArchitectures) {
      names.emplace_back(name);
      if (name != architecture_) continue;
      read_shared_keys();
      (this->*describe)();
      return {std::move(config_), metadata_.name()};
    }
    fail("{}: the GGUF architecture '{}' is not supported; expected one of {}", metadata_.name(),
         printable(architecture_), join(names, ", "));
  }

 private:
  // Keys are given without the architecture's name in front.
  std::string key(std::string_view name) const { return strformat("{}.{}", architecture_, name); }
  bool has(std::string_view name) const { return metadata_.has(key(name)); }
  int size(std::string_view name) const { return metadata_.size(key(name)); }

  void copy(std::string_view name, Json& object, const char* field) const {
    if (has(name)) object[field] = metadata_.json().at(key(name));
  }

  // For a size that may be a list with an entry for each layer.
  int size_at(std::string_view name, size_t layer) const {
    const auto sizes = metadata_.get<std::vector<int>>(key(name));
    if (sizes.empty()) fail("{}: {} is empty", metadata_.name(), key(name));
    return sizes[std::min(layer, sizes.size() - 1)];
  }

  // A list with true or false for each layer.
  std::vector<bool> flags(std::string_view name) const {
    const Json list = has(name) ? metadata_.json().at(key(name)) : Json();
    if (!list.is_array() || std::ssize(list) < layers_) {
      fail("{}: {} must have an entry for each of {} layers", metadata_.name(), key(name), layers_);
    }
    std::vector<bool> result(layers_);
    for (int i = 0; i < layers_; ++i) result[i] = list[i].is_boolean() ? list[i].get<bool>() : list[i] == 1;
    return result;
  }

  void set_layer_types(std::string_view name, const char* flagged) {
    for (const bool flag : flags(name)) config_["layer_types"].push_back(flag ? flagged : "full_attention");
  }

  const TensorInfo* tensor(std::string_view name) const {
    const auto found = header_.tensors.find(name);
    return found == header_.tensors.end() ? nullptr : &found->second;
  }

  // What each RoPE frequency is divided by. Empty if there are none, or if only the header is at hand.
  std::vector<double> rope_factors() const {
    const TensorInfo* factors = tensor("rope_freqs.weight");
    if (factors == nullptr) return {};
    if (factors->type->name != "F32" || factors->bytes > kMaxHeadSize / 2 * sizeof(float)) {
      fail("{}: rope_freqs.weight must hold an F32 for each pair of a head", metadata_.name());
    }
    std::vector<double> values(factors->data == nullptr ? 0 : factors->bytes / sizeof(float));
    for (size_t i = 0; i < values.size(); ++i) values[i] = load_unaligned<float>(factors->data, i);
    return values;
  }

  void read_shared_keys() {
    layers_ = size("block_count");
    if (layers_ > kMaxLayers) fail("{}: {} layers are too many", metadata_.name(), layers_);
    const int heads = size("attention.head_count");
    head_size_ = has("attention.key_length") ? size("attention.key_length") : size("embedding_length") / heads;
    if (head_size_ < 2 || head_size_ > kMaxHeadSize)
      fail("{}: head size {} is not supported", metadata_.name(), head_size_);
    config_ = {{"model_type", architecture_},
               {"num_hidden_layers", layers_},
               {"hidden_size", size("embedding_length")},
               {"num_attention_heads", heads},
               {"num_key_value_heads", has("attention.head_count_kv") ? size_at("attention.head_count_kv", 0) : heads},
               {"head_dim", head_size_},
               {"max_position_embeddings", size("context_length")},
               {"tie_word_embeddings", tensor("output.weight") == nullptr},
               {"attention_bias", tensor("blk.0.attn_q.bias") != nullptr || tensor("blk.0.attn_qkv.bias") != nullptr},
               {"mlp_bias", tensor("blk.0.ffn_up.bias") != nullptr}};
    if (has("feed_forward_length") && size_at("feed_forward_length", 0) > 0) {
      config_["intermediate_size"] = size_at("feed_forward_length", 0);
    }
    copy("attention.layer_norm_rms_epsilon", config_, "rms_norm_eps");
    copy("final_logit_softcapping", config_, "final_logit_softcapping");
    if (const TensorInfo* embedding = tensor("token_embd.weight")) {
      config_["vocab_size"] = embedding->shape.front();
    } else if (const auto tokens = header_.string_lists.find("tokenizer.ggml.tokens");
               tokens != header_.string_lists.end()) {
      config_["vocab_size"] = metadata_.size(key("vocab_size"), static_cast<int>(tokens->second.size()));
    }
    if (architecture_ != "dflash" && !metadata_.get<bool>(key("attention.causal"), true)) {
      fail("{} is an embedding model: its attention is not causal", metadata_.name());
    }
    read_rope();
  }

  void read_rope() {
    Json rope = {{"rope_type", "default"}, {"rope_theta", metadata_.get(key("rope.freq_base"), 1e4)}};
    const auto scaling = metadata_.get<std::string>(key("rope.scaling.type"), "linear");
    if (scaling != "none" && (scaling != "linear" || metadata_.get(key("rope.scaling.factor"), 0.0) > 0)) {
      rope["rope_type"] = scaling;
      copy("rope.scaling.factor", rope, "factor");
      copy("rope.scaling.original_context_length", rope, "original_max_position_embeddings");
      copy("rope.scaling.yarn_attn_factor", rope, "attention_factor");
      copy("rope.scaling.yarn_beta_fast", rope, "beta_fast");
      copy("rope.scaling.yarn_beta_slow", rope, "beta_slow");
      copy("rope.scaling.yarn_truncate", rope, "truncate");
      copy("rope.scaling.yarn_log_multiplier", rope, "mscale_all_dim");
      if (rope.contains("mscale_all_dim")) rope["mscale"] = 1;
    }
    // Half a dimension more, since the product with the head size is rounded down.
    if (has("rope.dimension_count") && size("rope.dimension_count") != head_size_) {
      rope["partial_rotary_factor"] = (size("rope.dimension_count") + 0.5) / head_size_;
    }
    if (const std::vector<double> factors = rope_factors(); !factors.empty()) rope["frequency_factors"] = factors;
    config_["rope_parameters"] = std::move(rope);
  }

  // Returns whether there are any.
  bool read_experts(const char* per_token_key) {
    if (metadata_.get<int>(key("expert_count"), 0) == 0) return false;
    config_["num_experts"] = size("expert_count");
    config_[per_token_key] = size("expert_used_count");
    config_["moe_intermediate_size"] = size("expert_feed_forward_length");
    config_["norm_topk_prob"] = true;
    if (metadata_.get<int>(key("expert_shared_feed_forward_length"), 0) != 0) {
      config_["shared_expert_intermediate_size"] = size("expert_shared_feed_forward_length");
    }
    return true;
  }

  // Mistral's dense models are written as this architecture too.
  void llama() {
    if (metadata_.get<int>(key("expert_count"), 0) != 0) {
      fail("{}: Mixtral's experts are not supported", metadata_.name());
    }
  }

  void mistral3() {
    llama();
    config_["model_type"] = "ministral3";
    config_["sliding_window"] = nullptr;
    copy("attention.temperature_scale", config_["rope_parameters"], "llama_4_scaling_beta");
  }

  void smollm3() {
    if (!has("attention.rope_pattern")) return;
    for (const bool rotary : flags("attention.rope_pattern")) config_["no_rope_layers"].push_back(rotary ? 1 : 0);
  }

  void qwen() {
    if (read_experts("num_experts_per_tok")) config_["model_type"] = "qwen3_moe";
  }

  // The MTP head counts as a last layer, and may be in a file without the others.
  void qwen3_5() {
    const int mtp_layers = metadata_.get<int>(key("nextn_predict_layers"), 0);
    if (mtp_layers < 0 || mtp_layers >= layers_)
      fail("{}: {} MTP layers are out of range", metadata_.name(), mtp_layers);
    config_["num_hidden_layers"] = layers_ -= mtp_layers;
    config_["mtp_num_hidden_layers"] = mtp_layers;
    config_["model_type"] = read_experts("num_experts_per_tok") ? "qwen3_5_moe" : "qwen3_5";
    if (mtp_layers > 0 && tensor("blk.0.attn_norm.weight") == nullptr) config_["model_type"] = "qwen3_5_mtp";
    if (!config_["rope_parameters"].contains("partial_rotary_factor") && has("rope.dimension_count")) {
      config_["rope_parameters"]["partial_rotary_factor"] = 1;
    }
    config_["linear_conv_kernel_dim"] = size("ssm.conv_kernel");
    config_["linear_key_head_dim"] = size("ssm.state_size");
    config_["linear_num_key_heads"] = size("ssm.group_count");
    config_["linear_num_value_heads"] = size("ssm.time_step_rank");
    config_["linear_value_head_dim"] = size("ssm.inner_size") / size("ssm.time_step_rank");
    copy("full_attention_interval", config_, "full_attention_interval");
    if (has("attention.recurrent_layers")) set_layer_types("attention.recurrent_layers", "linear_attention");
  }

  // The keys without a suffix describe the full-attention layers.
  void gemma4() {
    const std::vector<bool> sliding = flags("attention.sliding_window_pattern");
    const size_t first_sliding = std::ranges::find(sliding, true) - sliding.begin();
    const size_t first_full = std::ranges::find(sliding, false) - sliding.begin();
    const auto full_layer_has = [&](const char* name) {
      return tensor(strformat("blk.{}.{}.weight", first_full, name));
    };
    set_layer_types("attention.sliding_window_pattern", "sliding_attention");
    config_["model_type"] = "gemma4_text";
    config_["sliding_window"] = size("attention.sliding_window");
    config_["head_dim"] = size("attention.key_length_swa");
    config_["global_head_dim"] = head_size_;
    config_["num_key_value_heads"] = size_at("attention.head_count_kv", first_sliding);
    config_["num_global_key_value_heads"] = size_at("attention.head_count_kv", first_full);
    config_["attention_k_eq_v"] = full_layer_has("attn_k") != nullptr && full_layer_has("attn_v") == nullptr;
    config_["use_double_wide_mlp"] = size_at("feed_forward_length", layers_) != size_at("feed_forward_length", 0);
    config_["enable_moe_block"] = read_experts("top_k_experts");
    copy("attention.shared_kv_layers", config_, "num_kv_shared_layers");
    copy("embedding_length_per_layer_input", config_, "hidden_size_per_layer_input");

    // The pairs that do not turn have huge factors.
    const std::vector<double> factors = rope_factors();
    const double turning = factors.empty() ? 0.25 : (2.0 * std::ranges::count(factors, 1.0) + 0.5) / head_size_;
    config_["rope_parameters"] = {
        {"sliding_attention", {{"rope_theta", metadata_.get(key("rope.freq_base_swa"), 1e4)}}},
        {"full_attention",
         {{"rope_type", "proportional"},
          {"rope_theta", metadata_.get(key("rope.freq_base"), 1e6)},
          {"partial_rotary_factor", turning}}}};
  }

  // The converter drops the centroids, so the whole head is scored.
  void gemma4_assistant() {
    gemma4();
    config_["model_type"] = "gemma4_assistant";
    config_["backbone_hidden_size"] = size("embedding_length_out");
  }

  void eagle3() {
    const TensorInfo* head = tensor("output.weight");
    if (head == nullptr) fail("{} has no tensor output.weight", metadata_.name());
    config_["model_type"] = "llama";
    config_["draft_vocab_size"] = head->shape.front();
    copy("target_layers", config_, "eagle_aux_hidden_state_layer_ids");
    copy("target_hidden_size", config_, "target_hidden_size");
    copy("norm_before_residual", config_, "norm_before_residual");
    copy("norm_before_fc", config_, "norm_before_fc");
  }

  // The file names the layers that the features enter, and DFlash's config those that they leave.
  void dflash() {
    Json own = {{"mask_token_id", metadata_.get<int>("tokenizer.ggml.mask_token_id")}};
    for (const int layer : metadata_.get<std::vector<int>>(key("target_layers"))) {
      own["target_layer_ids"].push_back(layer - int64_t{1});
    }
    for (const char* name : {"block_size", "sample_from_anchor", "conv_kernel_size", "conv_group_size", "selector_rank",
                             "selector_top_k"}) {
      copy(name, own, name);
    }
    copy("logit_scale", own, "output_multiplier");
    copy("embedding_scale", own, "input_embedding_scale");
    if (has("attention.value_scale")) fail("{}: {} is not supported", metadata_.name(), key("attention.value_scale"));
    if (const TensorInfo* markov = tensor("markov_w1.weight")) config_["markov_rank"] = markov->shape.back();
    if (const TensorInfo* head = tensor("output.weight")) config_["draft_vocab_size"] = head->shape.front();
    config_["model_type"] = "qwen3";
    config_["dflash_config"] = std::move(own);
    copy("attention.causal", config_, "is_causal");
    if (has("attention.sliding_window")) {
      config_["sliding_window"] = size("attention.sliding_window");
      set_layer_types("attention.sliding_window_pattern", "sliding_attention");
    }
  }

  const Header& header_;
  const Config& metadata_;
  std::string architecture_;
  int layers_ = 0;
  int head_size_ = 0;
  Json config_;
};

}  // namespace

Config make_config(const Model& model) { return ConfigBuilder(model.header()).build(); }

}  // namespace stretto::gguf
