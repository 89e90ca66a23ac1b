// DFlash: the target's features become keys and values in every layer, and one pass fills a block of masks.

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "models/drafters/draft_parts.h"
#include "models/drafters/drafters.h"
#include "models/layers/llama_layer.h"

namespace stretto {
namespace {

// Evenly spread from layer 1 to the third from last.
std::vector<int> default_layer_ids(int target_layers, int count) {
  if (count == 1) return {target_layers / 2};
  std::vector<int> ids(count);
  for (int j = 0; j < count; ++j)
    ids[j] = static_cast<int>(std::nearbyint(1 + j * (target_layers - 4.0) / (count - 1)));
  return ids;
}

// Trainers differ on where they write a setting: in `dflash_config`, beside the layer's sizes, or at the top.
Config holder_of(const Config& config, std::string_view key) {
  for (const Config& nested : {config.child("dflash_config"), drafter_layer_config(config)}) {
    if (nested.has(key)) return nested;
  }
  return config;
}

template <class T>
std::optional<T> find_setting(const Config& config, std::string_view key) {
  return holder_of(config, key).find<T>(key);
}

int size_setting(const Config& config, std::string_view key, int fallback) {
  return holder_of(config, key).size(key, fallback);
}

// Unless the config says otherwise, sliding layers were trained causal within the block, and full layers were not.
bool is_causal(const Config& config, bool sliding) {
  if (sliding && find_setting<bool>(config, "sliding_window_non_causal") == true) return false;
  return find_setting<bool>(config, "is_causal").value_or(find_setting<bool>(config, "causal").value_or(sliding));
}

KvRule kv_rule(const Config& config, bool sliding, int group) {
  KvRule rule{.group = group, .causal = is_causal(config, sliding)};
  if (sliding || find_setting<bool>(config, "use_swa") == true) {
    const char* key = find_setting<int>(config, "swa_window_size") ? "swa_window_size" : "sliding_window";
    rule.window = holder_of(config, key).size(key);
    rule.strict_window = rule.causal;
  }
  // A block sees window - 1 rows of context, and `draft_window_size` counts those.
  if (find_setting<int>(config, "draft_window_size").value_or(0) != 0) {
    const int window = size_setting(config, "draft_window_size", 0) + 1;
    rule.window = rule.window > 0 ? std::min(rule.window, window) : window;
  }
  return rule;
}

class Dflash final : public DraftModel {
 public:
  Dflash(Loader& loader, const Config& config, const Config& layer, const std::string& prefix, Target& target)
      : config_(LlamaConfig::read(
            layer, {.attention = {.qk_norm = loader.weights.has(prefix + "layers.0.self_attn.q_norm.weight") ||
                                             layer.get<std::string>("model_type", "qwen3") == "qwen3"}})),
        vocabulary_(loader, prefix, config, config_.hidden_size, target, loader.weights.has("lm_head.weight")) {
    const bool speculators = config.has("speculators_model_type");
    const Config own = speculators ? config : config.child("dflash_config");
    const int target_layers = target.traits().layers;
    check_fit(config, "num_target_layers", config.size("num_target_layers", target_layers), target_layers);
    const auto ids = speculators ? config.get<std::vector<int>>("aux_hidden_state_layer_ids")
                                 : own.get("target_layer_ids", default_layer_ids(target_layers, config_.layers));
    const bool predicts_next = find_setting<bool>(config, "sample_from_anchor").value_or(false);
    const int block_size = size_setting(config, "block_size", 16) + predicts_next;
    traits_ = {.kind = DraftKind::kDflash,
               .style = DraftStyle::kBlock,
               .feature_width = tap_layers(target, config, ids, speculators ? 0 : 1),
               .block_size = std::min(block_size, size_setting(config, "runtime_block_size", block_size)),
               .mask_token = own.get<int>("mask_token_id"),
               .predicts_next = predicts_next};
    traits_.max_block_size = traits_.block_size;
    check_token(own, "mask_token_id", traits_.mask_token, target.traits().vocab_size);
    embedding_scale_ = speculators ? 1 : target.traits().embedding_scale;
    soft_cap_ = find_setting<double>(config, "final_logit_softcapping").value_or(0);

    fc_ = loader.matrix(prefix + "fc", config_.hidden_size, traits_.feature_width);
    hidden_norm_ = loader.norm(prefix + "hidden_norm", config_.hidden_size);
    full_ = read_full_layers(holder_of(config, "layer_types"), config_.layers, "sliding_attention", 1);
    for (int i = 0; i < config_.layers; ++i) {
      std::optional<AttentionKind>& kind = kinds_[full_[i]];
      if (!kind)
        kind = config_.attention_kind(loader, layer,
                                      kv_rule(config, !full_[i], static_cast<int>(cache_layout_.groups.size())));
      layers_.emplace_back(loader, strformat("{}layers.{}.", prefix, i), config_,
                           kind->add_layer(loader.backend, cache_layout_));
    }
    norm_ = loader.norm(prefix + "norm", config_.hidden_size);
  }

  // Context rows only write keys and values. They share each layer's matmul with the block, which sees them at once.
  void forward(Pass& pass) override {
    const RowRange block = pass.range(Variant::kBase);
    const RowRange context = pass.range(Variant::kContext);
    std::array<Attention, 2> block_attention;
    std::array<Attention, 2> context_attention;
    for (const bool full : {false, true}) {
      if (!kinds_[full]) continue;
      block_attention[full] = kinds_[full]->prepare(pass, block);
      context_attention[full] = kinds_[full]->prepare(pass, context);
    }

    const Rows u = pass.scratch.operand(pass.size(), config_.hidden_size);
    const Rows features = pass.scratch.operand(context.count, traits_.feature_width);
    pass.backend.gather(pass.inputs(context), features);
    pass.backend.norm(
        {.x = project(pass, features, *fc_), .weight = hidden_norm_, .epsilon = config_.epsilon, .out = context.of(u)});

    const Rows x = embed(pass, block, vocabulary_.embedding(), embedding_scale_);
    for (int i = 0; i < config_.layers; ++i) {
      const Scratch::Scope scope(pass.scratch);
      const LlamaLayer& layer = layers_[i];
      pass.backend.norm({.x = x, .weight = layer.input_norm, .epsilon = config_.epsilon, .out = block.of(u)});
      const Rows qkv = layer.attention.project_qkv(pass, u);
      layer.attention.store_kv(pass, context_attention[full_[i]], context.of(qkv));
      if (block.count == 0) continue;
      layer.attention.o_proj().add_to(pass, layer.attention.attend(pass, block_attention[full_[i]], block.of(qkv)), x);
      layer.feed_forward.forward(pass, x);
    }
    Scoring head = vocabulary_.head();
    head.soft_cap = soft_cap_;
    norm_and_score(pass, x, norm_, config_.epsilon, head);
  }

 private:
  LlamaConfig config_;
  DraftVocabulary vocabulary_;
  float embedding_scale_;
  float soft_cap_;
  std::unique_ptr<Matrix> fc_;
  DeviceFloats hidden_norm_;
  std::vector<bool> full_;
  std::array<std::optional<AttentionKind>, 2> kinds_;  // Sliding, full.
  std::vector<LlamaLayer> layers_;
  DeviceFloats norm_;
};

}  // namespace

std::unique_ptr<DraftModel> load_dflash(Loader& loader, const Config& config, Target& target) {
  return std::make_unique<Dflash>(loader, config, drafter_layer_config(config),
                                  find_prefix(loader.weights, {"model.", ""}), target);
}

}  // namespace stretto
