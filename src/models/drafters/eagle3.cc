// EAGLE-3 (arXiv 2503.01840): a step takes a token and a state, and gives the next of both. Committed positions get
// their state from a few of the target's layers.

#include <algorithm>

#include "base/error.h"
#include "models/drafters/draft_parts.h"
#include "models/drafters/drafters.h"
#include "models/layers/llama_layer.h"

namespace stretto {
namespace {

// Returns the width of the features. Ids at the top of the config name the layers' inputs. SpecForge's, under
// `eagle_config`, and DeepSpec's `target_layer_ids` name their outputs.
int tap_features(const Config& config, Target& target) {
  constexpr std::string_view kIds = "eagle_aux_hidden_state_layer_ids";
  using Ids = std::vector<int>;
  if (config.has(kIds)) return tap_layers(target, config, config.get<Ids>(kIds), 0);
  for (const std::string_view key : {kIds, std::string_view("target_layer_ids")}) {
    if (const auto ids = find_setting<Ids>(config, key)) return tap_layers(target, config, *ids, 1);
  }
  const int depth = target.traits().layers;
  return tap_layers(target, config, {2, depth / 2, depth - 3}, 0);
}

// A drafter whose layers all slide gets their window.
KvRule read_kv_rule(const Config& layer, int layers) {
  const std::vector<bool> full = read_full_layers(layer, layers, "sliding_attention", 1);
  const auto sliding = std::ranges::count(full, false);
  if (sliding > 0 && sliding < layers) fail("{}: layer_types must all be alike in an EAGLE-3 drafter", layer.name());
  const bool slides = layer.has("layer_types")
                          ? sliding > 0
                          : layer.get<bool>("use_sliding_window", false) && layer.has("sliding_window");
  return {.window = slides ? layer.size("sliding_window") : 0};
}

class Eagle3 final : public DraftModel {
 public:
  Eagle3(Loader& loader, const Config& config, const Config& layer, Target& target)
      : config_(LlamaConfig::read(
            layer, {.layers = 1, .attention = {.qk_norm = layer.get<std::string>("model_type", "llama") == "qwen3"}})),
        kind_(drafter_attention_kind(loader, config, config_, read_kv_rule(layer, config_.layers))),
        vocabulary_(loader, "", config, config_.hidden_size, target, /*own_head=*/true),
        target_size_(target.traits().hidden_size),
        norm_before_residual_(config.get<bool>("norm_before_residual", false)),
        norm_output_(config.get<bool>("norm_output", false)) {
    const int width = config_.hidden_size;
    check_fit(config, "target_hidden_size", config.size("target_hidden_size", width), target_size_);
    traits_ = {.kind = DraftKind::kEagle3,
               .style = DraftStyle::kChain,
               .feature_width = tap_features(config, target),
               .state_width = width,
               .block_size = 2,
               .max_block_size = 8,
               .noise_weight = 0.5F};

    if (config.get<bool>("norm_before_fc", false)) feature_norm_ = loader.norm("input_norm", traits_.feature_width);
    for (int i = 0; config.get<bool>("fc_norm", false) && i < traits_.feature_width / target_size_; ++i) {
      part_norms_.push_back(loader.norm(strformat("fc_norm.{}", i), target_size_));
    }
    fc_ = loader.matrix("fc", width, traits_.feature_width);

    // The first layer's attention reads the embedding and the state side by side.
    const std::string first = find_prefix(loader.weights, {"midlayer.", "layers.0."});
    LlamaConfig wide = config_;
    wide.attention.input_size = 2 * width;
    hidden_norm_ = loader.norm(first + "hidden_norm", width);
    for (int i = 0; i < config_.layers; ++i) {
      layers_.emplace_back(loader, i == 0 ? first : strformat("layers.{}.", i), i == 0 ? wide : config_,
                           kind_.add_layer(loader.backend, cache_layout_));
    }
    norm_ = loader.norm("norm", width);
  }

  void forward(Pass& pass) override {
    const float epsilon = config_.epsilon;
    const Rows x = pass.scratch.f32(pass.size(), config_.hidden_size);
    const RowRange steps = pass.range(Variant::kBase);
    const RowRange context = pass.range(Variant::kContext);
    if (steps.count > 0) pass.backend.gather(pass.inputs(steps), steps.of(x));
    if (context.count > 0) project_features(pass, context, context.of(x));

    const Attention attention = kind_.prepare(pass, pass.all());
    const LlamaLayer& first = layers_.front();
    const Rows embeddings = embed(pass, pass.all(), vocabulary_.embedding());
    const Rows both = normed_pair(pass, embeddings, first.input_norm, x, hidden_norm_, epsilon);
    if (layers_.size() == 1 && !pass.wants_scores()) {  // Only the KV of these rows is ever read.
      first.attention.store_kv(pass, attention, first.attention.project_qkv(pass, both));
      return;
    }
    if (norm_before_residual_) pass.backend.norm({.x = x, .weight = hidden_norm_, .epsilon = epsilon, .out = x});
    first.attention.o_proj().add_to(pass, first.attention.forward(pass, attention, both), x);
    first.feed_forward.forward(pass, x);
    for (const LlamaLayer& layer : std::span(layers_).subspan(1)) layer.forward(pass, attention, x);

    if (norm_output_) {
      finish_pass(pass, x, norm_, epsilon, vocabulary_.head());
    } else {
      write_hidden(pass, x);
      norm_and_score(pass, x, norm_, epsilon, vocabulary_.head());
    }
  }

 private:
  void project_features(Pass& pass, RowRange context, const Rows& out) const {
    const Scratch::Scope scope(pass.scratch);
    const Rows features = gather_inputs(pass, context, traits_.feature_width);
    const auto normalize = [&](const Rows& part, const Rows& weight) {
      pass.backend.norm({.x = part, .weight = weight, .epsilon = config_.epsilon, .out = part});
    };
    if (feature_norm_.rows) normalize(features, feature_norm_);
    for (int i = 0; i < std::ssize(part_norms_); ++i) {
      normalize(features.columns(i * target_size_, target_size_), part_norms_[i]);
    }
    pass.backend.matmul({.x = to_operand(pass, features), .weights = fc_.get(), .out = out});
  }

  LlamaConfig config_;
  AttentionKind kind_;
  DraftVocabulary vocabulary_;
  int target_size_;
  bool norm_before_residual_;
  bool norm_output_;
  DeviceFloats feature_norm_;  // Optional, as are the norms of its parts.
  std::vector<DeviceFloats> part_norms_;
  std::unique_ptr<Matrix> fc_;
  DeviceFloats hidden_norm_;
  std::vector<LlamaLayer> layers_;
  DeviceFloats norm_;
};

}  // namespace

std::unique_ptr<DraftModel> load_eagle3(Loader& loader, const Config& config, Target& target) {
  for (const char* key : {"use_aux_hidden_state", "use_input_layernorm_in_first_layer"})
    require_setting(config, key, true);
  for (const char* key : {"parallel_drafting", "use_mtp_layernorm"}) require_setting(config, key, false);
  return std::make_unique<Eagle3>(loader, config, drafter_layer_config(config), target);
}

}  // namespace stretto
