// EAGLE-3 (arXiv 2503.01840): a step takes a token and a state, and gives the next of both. Committed positions get
// their state from three of the target's layers.

#include "base/error.h"
#include "models/drafters/draft_parts.h"
#include "models/drafters/drafters.h"
#include "models/layers/llama_layer.h"

namespace stretto {
namespace {

class Eagle3 final : public DraftModel {
 public:
  Eagle3(Loader& loader, const Config& config, const Config& layer, Target& target)
      : config_(LlamaConfig::read(
            layer, {.layers = 1, .attention = {.qk_norm = layer.get<std::string>("model_type", "llama") == "qwen3"}})),
        kind_(config_.attention_kind(loader, layer)),
        vocabulary_(loader, "", config, config_.hidden_size, target, /*own_head=*/true),
        target_size_(target.traits().hidden_size),
        norm_before_residual_(config.get<bool>("norm_before_residual", false)),
        norm_output_(config.get<bool>("norm_output", false)) {
    const int width = config_.hidden_size;
    check_fit(config, "target_hidden_size", config.size("target_hidden_size", width), target_size_);
    const int depth = target.traits().layers;
    constexpr std::string_view kIds = "eagle_aux_hidden_state_layer_ids";
    const auto ids = config.get(kIds, config.child("eagle_config").get(kIds, std::vector{2, depth / 2, depth - 3}));
    traits_ = {.kind = DraftKind::kEagle3,
               .style = DraftStyle::kChain,
               .feature_width = tap_layers(target, config, ids, 0),
               .state_width = width,
               .block_size = 2,
               .max_block_size = 8};

    if (config.get<bool>("norm_before_fc", false)) feature_norm_ = loader.norm("input_norm", traits_.feature_width);
    for (size_t i = 0; config.get<bool>("fc_norm", false) && i < ids.size(); ++i) {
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
  return std::make_unique<Eagle3>(loader, config, drafter_layer_config(config), target);
}

}  // namespace stretto
