// DFlash: the target's features become keys and values in every layer, and one pass fills a block of masks.

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "models/draft_parts.h"
#include "models/drafters.h"
#include "models/llama_layer.h"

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

class Dflash final : public DraftModel {
 public:
  Dflash(Loader& loader, const Config& config, const Config& layer, const std::string& prefix, Target& target)
      : config_(LlamaConfig::read(
            layer, {.attention = {.qk_norm = loader.weights.has(prefix + "layers.0.self_attn.q_norm.weight") ||
                                             layer.get<std::string>("model_type", "qwen3") == "qwen3"}})),
        vocabulary_(loader, prefix, config, config_.hidden_size, target,
                    config.has("draft_vocab_size") && loader.weights.has("lm_head.weight")) {
    const bool speculators = config.has("speculators_model_type");
    const Config own = speculators ? config : config.child("dflash_config");
    const int target_layers = target.traits().layers;
    check_fit(config, "num_target_layers", config.size("num_target_layers", target_layers), target_layers);
    const auto ids = speculators ? config.get<std::vector<int>>("aux_hidden_state_layer_ids")
                                 : own.get("target_layer_ids", default_layer_ids(target_layers, config_.layers));
    const bool predicts_next = config.get<bool>("sample_from_anchor", false);
    const int block_size = own.size("block_size", config.size("block_size", 16)) + predicts_next;
    traits_ = {.kind = DraftKind::kDflash,
               .style = DraftStyle::kBlock,
               .feature_width = tap_layers(target, config, ids, speculators ? 0 : 1),
               .block_size = std::min(block_size, config.size("runtime_block_size", block_size)),
               .mask_token = own.get<int>("mask_token_id"),
               .predicts_next = predicts_next};
    traits_.max_block_size = traits_.block_size;
    check_token(own, "mask_token_id", traits_.mask_token, target.traits().vocab_size);
    embedding_scale_ = speculators ? 1 : target.traits().embedding_scale;
    soft_cap_ = config.get<double>("final_logit_softcapping", own.get<double>("final_logit_softcapping", 0));

    fc_ = loader.matrix(prefix + "fc", config_.hidden_size, traits_.feature_width);
    hidden_norm_ = loader.norm(prefix + "hidden_norm", config_.hidden_size);
    full_ = read_full_layers(layer, config_.layers, "sliding_attention", 1);
    for (int i = 0; i < config_.layers; ++i) {
      std::optional<AttentionKind>& kind = kinds_[full_[i]];
      if (!kind) kind = config_.attention_kind(loader, layer, key_rule(config, layer, full_[i]));
      layers_.emplace_back(loader, strformat("{}layers.{}.", prefix, i), config_,
                           kind->add_layer(loader.backend, cache_layout_));
    }
    norm_ = loader.norm(prefix + "norm", config_.hidden_size);
  }

  // Context rows only write keys and values. They share each layer's product with the block, which sees them at once.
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
      layer.attention.store_keys(pass, context_attention[full_[i]], context.of(qkv));
      if (block.count == 0) continue;
      layer.attention.o_proj().add_to(pass, layer.attention.attend(pass, block_attention[full_[i]], block.of(qkv)), x);
      layer.feed_forward.forward(pass, x);
    }
    Scoring head = vocabulary_.head();
    head.soft_cap = soft_cap_;
    norm_and_score(pass, x, norm_, config_.epsilon, head);
  }

 private:
  KeyRule key_rule(const Config& config, const Config& layer, bool full) const {
    // A block sees window - 1 rows of context, and `draft_window_size` counts those.
    const int draft_window =
        config.child("dflash_config").size("draft_window_size", config.size("draft_window_size", 0));
    KeyRule rule{.group = static_cast<int>(cache_layout_.groups.size()),
                 .window = draft_window > 0 ? draft_window + 1 : 0};
    if (full) return rule;
    rule.window = std::min(layer.size("sliding_window"), rule.window > 0 ? rule.window : layer.size("sliding_window"));
    // Sliding layers are trained causal within the block, unless the config says otherwise.
    rule.causal = !config.get<bool>("sliding_window_non_causal", false) && config.get<bool>("is_causal", true);
    rule.strict_window = rule.causal;
    return rule;
  }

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
