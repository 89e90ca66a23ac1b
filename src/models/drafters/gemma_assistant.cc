// Gemma 4's assistant: a few narrow Gemma layers with no KV of their own, which attend over the target's cache.

#include <array>

#include "base/error.h"
#include "models/drafters/drafters.h"
#include "models/layers/gemma_layer.h"

namespace stretto {
namespace {

class GemmaAssistant final : public DraftModel {
 public:
  GemmaAssistant(Loader& loader, const Config& config, const Config& text, const Target& target)
      : target_(target), config_(GemmaConfig::read(text)) {
    const int width = config_.hidden_size;
    const int backbone = target.traits().hidden_size;
    const int vocab_size = target.traits().vocab_size;
    check_fit(config, "backbone_hidden_size", config.size("backbone_hidden_size"), backbone);
    check_fit(text, "vocab_size", text.size("vocab_size"), vocab_size);
    traits_ = {.kind = DraftKind::kMtp,
               .style = DraftStyle::kSharedKv,
               .takes_final_hidden = true,
               .feature_width = backbone,
               .state_width = backbone,
               .block_size = 4,
               .max_block_size = 8,
               .adaptive = AdaptiveRule::kExtending,
               .noise_weight = 0.5F};
    config_.shared_layers = config_.layers;
    config_.per_layer_input_size = 0;

    pre_projection_ = loader.matrix("pre_projection", width, 2 * backbone);
    for (int i = 0; i < config_.layers; ++i) {
      const bool full = config_.full[i];
      const KvSource keys = shared_kv(text, full);
      AttentionShape& shape = full ? config_.full_shape : config_.sliding_shape;
      shape =
          checked_attention_shape(text, shape.heads, keys.kv_heads, shape.head_size);  // The KV heads are the target's.
      if (!kinds_[full]) kinds_[full] = config_.attention_kind(loader, text, !full, {.group = keys.group});
      layers_.emplace_back(loader, strformat("model.layers.{}.", i), config_, i, keys.layer_offset);
    }
    norm_ = loader.norm("model.norm", width);
    post_projection_ = loader.matrix("post_projection", backbone, width);

    const bool tied = config.get<bool>("tie_word_embeddings", true);
    head_ = loader.matrix(tied ? "model.embed_tokens" : "lm_head", vocab_size, width);
    loader.weights.skip([](std::string_view tensor) {
      return tensor.starts_with("model.embed_tokens.") || tensor.starts_with("lm_head.");
    });
    if (config.get<bool>("use_ordered_embeddings", false)) load_centroids(loader, config);
  }

  void forward(Pass& pass) override {
    const int backbone = traits_.state_width;
    const Rows both = pass.scratch.f32(pass.size(), 2 * backbone);
    pass.backend.embed(target_.embedding(), pass.tokens(pass.all()), target_.traits().embedding_scale,
                       both.columns(0, backbone));
    pass.backend.gather(pass.inputs(pass.all()), both.columns(backbone, backbone));
    const Rows x = project(pass, to_operand(pass, both), *pre_projection_);

    std::array<Attention, 2> attention;
    for (const bool full : {false, true}) {
      if (kinds_[full]) attention[full] = kinds_[full]->prepare(pass, pass.all());
    }
    for (int i = 0; i < config_.layers; ++i) layers_[i].forward(pass, attention[config_.full[i]], x);

    // Every row is a step, and wants a score.
    Scoring head{.hidden = normed_operand(pass, x, norm_, config_.epsilon), .head = head_.get()};
    write_hidden(pass, project(pass, head.hidden, *post_projection_));
    if (centroids_) {
      head.shortlist = {project(pass, head.hidden, *centroids_),
                        top_centroids_,
                        {reinterpret_cast<const Token*>(token_ordering_.get()), head_->outputs()}};
    }
    pass.score(head);
  }

 private:
  KvSource shared_kv(const Config& text, bool full) const {
    const std::optional<KvSource> keys = target_.last_kv(!full);
    if (!keys) fail("the drafter does not fit the model: it reads the keys of a Gemma 4 model's layers");
    const AttentionShape& shape = full ? config_.full_shape : config_.sliding_shape;
    check_fit(text, "head size", shape.head_size, keys->head_size);
    if (!full) check_fit(text, "sliding_window", config_.window, keys->window);
    return *keys;
  }

  void load_centroids(Loader& loader, const Config& config) {
    const int vocab_size = head_->outputs();
    const int count = config.size("num_centroids", 2048);
    top_centroids_ = config.size("centroid_intermediate_top_k", 32);
    if (vocab_size % count != 0 || top_centroids_ > count) {
      fail("{}: the best {} of {} centroids do not divide a vocabulary of {}", config.name(), top_centroids_, count,
           vocab_size);
    }
    centroids_ = loader.matrix("masked_embedding.centroids", count, config_.hidden_size);
    std::vector<Token> ordering;
    for (const int64_t token : loader.weights.integers("masked_embedding.token_ordering", vocab_size)) {
      if (token < 0 || token >= vocab_size)
        fail("token_ordering holds {}, outside the vocabulary of {}", token, vocab_size);
      ordering.push_back(static_cast<Token>(token));
    }
    token_ordering_ = loader.tokens(ordering);
  }

  const Target& target_;
  GemmaConfig config_;
  std::unique_ptr<Matrix> pre_projection_;
  std::array<std::optional<AttentionKind>, 2> kinds_;  // Sliding, full.
  std::vector<GemmaLayer> layers_;
  DeviceFloats norm_;
  std::unique_ptr<Matrix> post_projection_;
  std::unique_ptr<Matrix> head_;
  std::unique_ptr<Matrix> centroids_;  // Optional, with the two below.
  Buffer token_ordering_;
  int top_centroids_ = 0;
};

}  // namespace

std::unique_ptr<DraftModel> load_gemma_assistant(Loader& loader, const Config& config, const Target& target) {
  return std::make_unique<GemmaAssistant>(loader, config, text_config(config), target);
}

}  // namespace stretto
