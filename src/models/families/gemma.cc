#include "models/families/gemma.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "models/layers/gemma_layer.h"
#include "models/layers/gemma_vision.h"

namespace stretto {
namespace {

struct Layout {
  bool diffusion = false;
  std::string text;    // Prefix of the language model.
  std::string vision;  // Prefix of `vision_tower` and `embed_vision`.
};

// The small models' second embedding, of which each layer takes one slice.
class PerLayerInputs {
 public:
  PerLayerInputs(Loader& loader, const std::string& prefix, const GemmaConfig& config, const Config& text)
      : size_(config.per_layer_input_size),
        epsilon_(config.epsilon),
        pad_token_(text.get<int>("pad_token_id", 0)),
        table_(loader.matrix(prefix + "embed_tokens_per_layer", text.size("vocab_size"), config.layers * size_)),
        projection_(loader.matrix(prefix + "per_layer_model_projection", config.layers * size_, config.hidden_size)),
        norm_(loader.norm(prefix + "per_layer_projection_norm", size_)) {
    check_token(text, "pad_token_id", pad_token_, table_->outputs());
  }

  Rows forward(Pass& pass, const Rows& embeddings) const {
    const Rows out = pass.scratch.f32(pass.size(), table_->inputs());
    const auto tokens =
        pass.upload_each<Token>(pass.all(), [this](const Row& row) { return row.input ? pad_token_ : row.token; });
    pass.backend.embed(*table_, tokens, std::sqrt(static_cast<float>(size_)), out);
    const Scratch::Scope scope(pass.scratch);
    const Rows projected = pass.scratch.f32(pass.size(), out.width);
    pass.backend.matmul({.x = to_operand(pass, embeddings),
                         .weights = projection_.get(),
                         .out = projected,
                         .scale = 1 / std::sqrt(static_cast<float>(embeddings.width))});
    pass.backend.norm({.x = projected,
                       .weight = norm_,
                       .epsilon = epsilon_,
                       .out = out,
                       .residual = out,
                       .scale = 1 / std::numbers::sqrt2_v<float>,
                       .group = size_});
    return out;
  }

 private:
  int size_;
  float epsilon_;
  Token pad_token_;  // Stands in for an image cell.
  std::unique_ptr<Matrix> table_;
  std::unique_ptr<Matrix> projection_;
  DeviceFloats norm_;
};

// The decoder's input: the canvas token's embedding, plus an MLP of the previous step's soft embedding, normalized.
class SelfConditioning {
 public:
  SelfConditioning(Loader& loader, const std::string& prefix, const GemmaConfig& config)
      : epsilon_(config.epsilon),
        pre_norm_(loader.norm(prefix + "pre_norm", config.hidden_size)),
        mlp_(loader, prefix, config.hidden_size, config.intermediate_size, config.activation),
        zero_(loader.floats(std::vector<float>(config.hidden_size))) {}

  void forward(Pass& pass, RowRange range, const Rows& x) const {
    const Scratch::Scope scope(pass.scratch);
    const auto* zero = reinterpret_cast<const float*>(zero_.rows.data);
    const Rows soft = pass.scratch.f32(x.count, x.width);
    pass.backend.gather(
        pass.upload_each<const float*>(range, [zero](const Row& row) { return row.input ? row.input : zero; }), soft);
    // The soft embedding lacks the embedding scale, sqrt(width), which under a norm only rescales epsilon.
    mlp_.forward(pass, normed_operand(pass, soft, pre_norm_, epsilon_ / x.width), x, /*accumulate=*/true);
    pass.backend.norm({.x = x, .epsilon = epsilon_, .out = x});
  }

 private:
  float epsilon_;
  DeviceFloats pre_norm_;
  Mlp mlp_;
  DeviceFloats zero_;
};

void read_denoiser_options(CheckpointOptions& checkpoint) {
  const Config& generation = checkpoint.generation;
  checkpoint.max_tokens = generation.size("max_new_tokens", 256);
  checkpoint.unset("repetition_penalty");  // A denoiser has no penalties.

  const Config sampler = generation.child("sampler_config");
  if (const auto name = sampler.find<std::string>("_cls_name"); name && name != "EntropyBoundSamplerConfig") {
    fail("{}: the sampler {} is not supported; expected EntropyBoundSamplerConfig", sampler.name(), *name);
  }
  checkpoint.copy(sampler, "entropy_bound", "entropy_bound");
  for (const Config& from : {generation, generation.child("linear_temperature_schedule_config"),
                             generation.child("diffusion_stopping_config")}) {
    for (const char* key : {"max_denoising_steps", "t_min", "t_max", "stability_threshold", "confidence_threshold"}) {
      checkpoint.copy(from, key, key);
    }
  }
}

class Gemma final : public Target {
 public:
  Gemma(Loader& loader, const Config& config, const Config& text, const Layout& layout)
      : config_(GemmaConfig::read(text, layout.diffusion)) {
    traits_.layers = config_.layers;
    traits_.hidden_size = config_.hidden_size;
    traits_.max_context = 131072;
    traits_.embedding_scale = std::sqrt(static_cast<float>(config_.hidden_size));
    load_vocabulary(loader, text, layout.text, "lm_head", text.get<bool>("tie_word_embeddings", true));
    if (config_.per_layer_input_size > 0) per_layer_inputs_.emplace(loader, layout.text, config_, text);
    load_layers(loader, text, layout);
    norm_ = loader.norm(layout.text + "norm", config_.hidden_size);

    if (layout.diffusion) {
      // Self-conditioning takes its soft embeddings from the head.
      if (head_) fail("{}: an lm_head that differs from the embedding is not supported", config.name());
      traits_.family = {.methods = {"canvas_diffusion", "turbo_diffusion", "autoregressive"},
                        .drafts_itself = true,
                        .read_options = read_denoiser_options};
      traits_.canvas_length = config.size("canvas_length", 256);
      self_conditioning_.emplace(loader, layout.text + "self_conditioning.", config_);
      for (int i = 0; i < config_.layers; ++i) {
        layers_[i].set_encoder_scalar(
            loader.scalar(strformat("model.encoder.language_model.layers.{}.layer_scalar", i)));
      }
    }
    vision_ = load_gemma_vision(loader, layout.vision, config, traits_);
    loader.weights.skip([&](std::string_view tensor) {
      return tensor.starts_with(layout.vision + "audio_tower.") || tensor.starts_with(layout.vision + "embed_audio.") ||
             (layout.diffusion && tensor.starts_with("model.encoder.language_model."));  // Copies of tied weights.
    });
  }

  void forward(Pass& pass) override {
    Rows x = embed(pass, pass.all(), *embedding_, traits_.embedding_scale);
    const RowRange prompt = pass.range(Variant::kBase);
    if (std::ranges::any_of(pass.rows().first(prompt.count), [](const Row& row) { return row.input != nullptr; })) {
      pass.backend.gather(pass.inputs(prompt), prompt.of(x));  // Image cells.
    }
    if (const RowRange canvas = pass.range(Variant::kDecoder); canvas.count > 0) {
      self_conditioning_->forward(pass, canvas, canvas.of(x));
    }
    Rows per_layer = per_layer_inputs_ ? per_layer_inputs_->forward(pass, x) : Rows{};

    std::array<Attention, 2> attention = prepare_attention(pass, kinds_);
    const auto features = pass.outputs(&Row::features);
    write_features(pass, features, 0, x);
    for (int i = 0; i < config_.layers; ++i) {
      if (i + 1 == config_.layers - config_.shared_layers && drops_rows_at(pass, i)) {
        layers_[i].store_kv(pass, attention[config_.full[i]], x);
        pass.drop_rows({&x, &per_layer});
        if (pass.size() == 0) return;
        attention = prepare_attention(pass, kinds_);
      }
      const int size = config_.per_layer_input_size;
      layers_[i].forward(pass, attention[config_.full[i]], x, per_layer.columns(i * size, size));
      write_features(pass, features, i + 1, x);
    }
    finish_pass(pass, x, norm_, config_.epsilon, {.head = &head(), .soft_cap = config_.soft_cap});
  }

  std::optional<KvSource> last_kv(bool sliding) const override { return last_kv_[!sliding]; }
  const VisionTower* vision() const override { return vision_.get(); }

 private:
  void load_layers(Loader& loader, const Config& text, const Layout& layout) {
    for (int i = 0; i < config_.layers; ++i) {
      const bool full = config_.full[i];
      if (i < config_.layers - config_.shared_layers) {
        // The cells of an image see each other. DiffusionGemma lets them in every layer, whatever the window; Gemma 4
        // only in its sliding layers, and within the window.
        const KvRule rule{.group = static_cast<int>(cache_layout_.groups.size()),
                          .causal = full && !layout.diffusion,
                          .strict_window = !layout.diffusion};
        if (!kinds_[full]) kinds_[full] = config_.attention_kind(loader, text, !full, rule);
        const AttentionKind& kind = *kinds_[full];
        last_kv_[full] = {kind.rule().group, kind.add_layer(loader.backend, cache_layout_), kind.shape().kv_heads,
                          kind.shape().head_size, kind.rule().window};
      }
      if (!last_kv_[full]) fail("{}: layer {} shares keys, but no earlier layer of its type has any", text.name(), i);
      layers_.emplace_back(loader, strformat("{}layers.{}.", layout.text, i), config_, i, last_kv_[full]->layer_offset);
    }
  }

  GemmaConfig config_;
  std::array<std::optional<AttentionKind>, 2> kinds_;  // Sliding, full.
  std::array<std::optional<KvSource>, 2> last_kv_;
  std::optional<PerLayerInputs> per_layer_inputs_;
  std::optional<SelfConditioning> self_conditioning_;
  std::vector<GemmaLayer> layers_;
  DeviceFloats norm_;
  std::unique_ptr<VisionTower> vision_;
};

}  // namespace

std::unique_ptr<Target> load_gemma4(Loader& loader, const Config& config) {
  const std::string prefix = find_prefix(loader.weights, {"language_model.model.", "model.language_model.", "model."});
  const Layout layout{.text = prefix, .vision = prefix.starts_with("model.") ? "model." : ""};
  return std::make_unique<Gemma>(loader, config, text_config(config), layout);
}

std::unique_ptr<Target> load_diffusion_gemma(Loader& loader, const Config& config) {
  if (!config.get<bool>("tie_word_embeddings", true)) {
    fail("{}: tie_word_embeddings is false, but an encoder with weights of its own is not supported", config.name());
  }
  const Layout layout{.diffusion = true, .text = "model.decoder.", .vision = "model.encoder."};
  return std::make_unique<Gemma>(loader, config, text_config(config), layout);
}

}  // namespace stretto
