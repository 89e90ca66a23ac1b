#include "models/families/qwen3_5.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <variant>

#include "base/error.h"
#include "models/layers/llama_layer.h"
#include "models/layers/qwen_vision.h"

namespace stretto {
namespace {

bool is_converted(const Weights& weights) { return weights.has_prefix("language_model.model."); }

// Published checkpoints store a norm's weight less 1; MLX conversions have added it already.
LlamaConfig read_config(const Config& text, bool converted) {
  return LlamaConfig::read(
      text, {.shape = {.head_size = 256},
             .default_rotary_share = 0.25,
             .attention = {.qk_norm = true, .norm_offset = converted ? 0.0F : 1.0F, .output_gate = true}});
}

AttentionKind multimodal_attention(Loader& loader, const Config& text, const LlamaConfig& config) {
  const Config parameters = rope_parameters(text);
  const int head_size = config.shape.head_size;
  RopeSettings rope = read_rope(text, parameters, head_size, config.default_theta, config.default_rotary_share);
  rope.sections = parameters.get<std::vector<int>>("mrope_section", {11, 11, 10});
  if (rope.sections.size() != 3) fail("{}: mrope_section must have three entries", parameters.name());
  return {
      config.shape, {}, Rope(loader, std::move(rope)), 1 / std::sqrt(static_cast<float>(head_size)), config.epsilon};
}

DeltaNetShape read_delta_net_shape(const Config& text) {
  const DeltaNetShape shape{text.size("linear_num_key_heads"), text.size("linear_num_value_heads"),
                            text.size("linear_key_head_dim"), text.size("linear_value_head_dim"),
                            text.size("linear_conv_kernel_dim", 4)};
  for (const int size : {shape.key_size, shape.value_size}) {
    if (size % 32 != 0 || size > 256) {
      fail("{}: linear head size {} is not supported; expected a multiple of 32 up to 256", text.name(), size);
    }
  }
  if (shape.value_heads % shape.key_heads != 0) {
    fail("{}: {} linear value heads on {} key heads are not supported", text.name(), shape.value_heads,
         shape.key_heads);
  }
  return shape;
}

class DeltaNetLayer {
 public:
  DeltaNetLayer(Loader& loader, const std::string& prefix, const LlamaConfig& config, const DeltaNetShape& shape,
                size_t layer_offset)
      : shape_(shape),
        layer_offset_(layer_offset),
        epsilon_(config.epsilon),
        input_norm_(loader.norm(prefix + "input_layernorm", config.hidden_size, config.attention.norm_offset)),
        feed_forward_(loader, prefix, config, config.experts > 0) {
    const std::string net = prefix + "linear_attn.";
    const auto in_proj = [&](const char* name, int rows) {
      return loader.weights.matrix(net + "in_proj_" + name, rows, config.hidden_size);
    };
    in_proj_ = loader.matrix({.parts = {in_proj("qkv", shape.channels()), in_proj("z", value_width()),
                                        in_proj("a", shape.value_heads), in_proj("b", shape.value_heads)}});
    std::vector<int64_t> conv_shape = {shape.channels(), 1, shape.conv_size};
    if (config.attention.norm_offset == 0) std::swap(conv_shape[1], conv_shape[2]);  // As MLX converts it.
    conv_ = loader.floats(loader.weights.floats(net + "conv1d.weight", conv_shape), shape.channels());
    a_log_ = loader.vector(net + "A_log", shape.value_heads);
    dt_bias_ = loader.vector(net + "dt_bias", shape.value_heads);
    norm_ = loader.norm(net + "norm", shape.value_size);
    out_proj_.weights = loader.matrix(net + "out_proj", config.hidden_size, value_width());
  }

  void forward(Pass& pass, DeviceSpan<const DeltaNetSegment> segments, const Rows& x) const {
    const Scratch::Scope scope(pass.scratch);
    const Rows projected = project(pass, normed_operand(pass, x, input_norm_, epsilon_), *in_proj_);
    const Rows z = projected.columns(shape_.channels(), value_width());
    const Rows a_and_b = projected.columns(shape_.channels() + value_width(), 2 * shape_.value_heads);
    const Rows mixed = pass.scratch.f32(x.count, value_width());
    pass.backend.delta_net({.shape = shape_,
                            .segments = segments,
                            .layer_offset = layer_offset_,
                            .qkv = projected.columns(0, shape_.channels()),
                            .a = a_and_b.columns(0, shape_.value_heads),
                            .b = a_and_b.columns(shape_.value_heads, shape_.value_heads),
                            .conv_weights = conv_,
                            .a_log = a_log_,
                            .dt_bias = dt_bias_,
                            .out = mixed});
    pass.backend.norm({.x = mixed, .weight = norm_, .epsilon = epsilon_, .out = mixed, .group = shape_.value_size});
    const Rows gated = pass.scratch.operand(x.count, value_width());
    pass.backend.gate({.x = mixed, .gate = z, .activation = Activation::kSilu, .out = gated});
    out_proj_.add_to(pass, gated, x);
    feed_forward_.forward(pass, x);
  }

 private:
  int value_width() const { return shape_.value_heads * shape_.value_size; }

  DeltaNetShape shape_;
  size_t layer_offset_;
  float epsilon_;
  DeviceFloats input_norm_;
  std::unique_ptr<Matrix> in_proj_;  // [qkv | z | a | b].
  DeviceFloats conv_;
  DeviceFloats a_log_;
  DeviceFloats dt_bias_;
  DeviceFloats norm_;
  Linear out_proj_;
  FeedForward feed_forward_;
};

class Qwen35 final : public Target {
 public:
  Qwen35(Loader& loader, const Config& config, const Config& text, const std::filesystem::path& folder, bool converted)
      : config_(read_config(text, converted)), kind_(multimodal_attention(loader, text, config_)) {
    const std::string prefix =
        find_prefix(loader.weights, {"language_model.model.", "model.language_model.", "model."});
    traits_.layers = config_.layers;
    traits_.hidden_size = config_.hidden_size;
    traits_.max_context = 32768;
    const bool tied = config.get<bool>("tie_word_embeddings", text.get<bool>("tie_word_embeddings", false));
    load_vocabulary(loader, text, prefix, converted ? "language_model.lm_head" : "lm_head", tied);

    const DeltaNetShape net = read_delta_net_shape(text);
    const std::vector<bool> full =
        read_full_layers(text, config_.layers, "linear_attention", text.size("full_attention_interval", 4));
    for (int i = 0; i < config_.layers; ++i) {
      const std::string layer = strformat("{}layers.{}.", prefix, i);
      if (full[i]) {
        layers_.emplace_back(
            LlamaLayer(loader, layer, config_, kind_.add_layer(loader.backend, cache_layout_), config_.experts > 0));
      } else {
        layers_.emplace_back(DeltaNetLayer(loader, layer, config_, net, cache_layout_.state_bytes));
        cache_layout_.state_bytes += loader.backend.delta_net_layer_bytes(net);
      }
    }
    if (cache_layout_.groups.empty()) fail("{}: a model with no full_attention layer is not supported", text.name());
    norm_ = loader.norm(prefix + "norm", config_.hidden_size, config_.attention.norm_offset);
    vision_ = load_qwen_vision(loader, config, folder, traits_);
    loader.weights.skip([](std::string_view tensor) { return tensor.starts_with("language_model.mtp."); });
  }

  void forward(Pass& pass) override {
    Attention attention = kind_.prepare(pass, pass.all());
    const auto states = pass.advance_recurrent_states();
    const auto features = pass.outputs(&Row::features);
    Rows x = embed(pass, pass.all(), *embedding_);
    if (std::ranges::any_of(pass.rows(), [](const Row& row) { return row.input != nullptr; })) {
      pass.backend.gather(pass.inputs(pass.all()), x);  // Image cells.
    }
    write_features(pass, features, 0, x);
    for (int i = 0; i < config_.layers; ++i) {
      if (const auto* layer = std::get_if<LlamaLayer>(&layers_[i])) {
        if (i + 1 == config_.layers && drops_rows_at(pass, i)) {
          layer->store_kv(pass, attention, x);
          pass.drop_rows({&x});
          if (pass.size() == 0) return;
          attention = kind_.prepare(pass, pass.all());
        }
        layer->forward(pass, attention, x);
      } else {
        std::get<DeltaNetLayer>(layers_[i]).forward(pass, states, x);
      }
      write_features(pass, features, i + 1, x);
    }
    finish_pass(pass, x, norm_, config_.epsilon, {.head = &head()});
  }

  const VisionTower* vision() const override { return vision_.get(); }

 private:
  LlamaConfig config_;
  AttentionKind kind_;
  std::vector<std::variant<LlamaLayer, DeltaNetLayer>> layers_;
  DeviceFloats norm_;
  std::unique_ptr<VisionTower> vision_;
};

// A step takes a token and a hidden state, the target's or the previous step's, and gives the next of both.
class MtpHead final : public DraftModel {
 public:
  MtpHead(Loader& loader, const Config& text, const LlamaConfig& config, const std::string& prefix,
          const Target& target)
      : target_(target),
        epsilon_(config.epsilon),
        kind_(config.attention_kind(loader, text)),
        embedding_norm_(
            loader.norm(prefix + "pre_fc_norm_embedding", config.hidden_size, config.attention.norm_offset)),
        hidden_norm_(loader.norm(prefix + "pre_fc_norm_hidden", config.hidden_size, config.attention.norm_offset)),
        fc_(loader.matrix(prefix + "fc", config.hidden_size, 2 * config.hidden_size)),
        layer_(loader, prefix + "layers.0.", config, kind_.add_layer(loader.backend, cache_layout_),
               config.experts > 0),
        norm_(loader.norm(prefix + "norm", config.hidden_size, config.attention.norm_offset)) {
    traits_ = {.kind = DraftKind::kMtp,
               .style = DraftStyle::kChain,
               .takes_final_hidden = true,
               .feature_width = config.hidden_size,
               .state_width = config.hidden_size,
               .block_size = 3,
               .max_block_size = 8};
  }

  void forward(Pass& pass) override {
    const int width = traits_.state_width;
    const Rows both = normed_pair(pass, embed(pass, pass.all(), target_.embedding()), embedding_norm_,
                                  gather_inputs(pass, pass.all(), width), hidden_norm_, epsilon_);
    const Rows x = project(pass, both, *fc_);
    layer_.forward(pass, kind_.prepare(pass, pass.all()), x);
    finish_pass(pass, x, norm_, epsilon_, {.head = &target_.head()});
  }

 private:
  const Target& target_;
  float epsilon_;
  AttentionKind kind_;
  DeviceFloats embedding_norm_;
  DeviceFloats hidden_norm_;
  std::unique_ptr<Matrix> fc_;
  LlamaLayer layer_;
  DeviceFloats norm_;
};

}  // namespace

std::unique_ptr<Target> load_qwen3_5(Loader& loader, const Config& config, const std::filesystem::path& folder) {
  return std::make_unique<Qwen35>(loader, config, text_config(config), folder, is_converted(loader.weights));
}

std::unique_ptr<DraftModel> load_qwen3_5_mtp(Loader& loader, const Config& config, const Target& target) {
  const Config text = text_config(config);
  const bool split = !loader.weights.has_prefix("mtp.");
  const LlamaConfig layer = read_config(text, split || is_converted(loader.weights));
  check_fit(text, "hidden_size", layer.hidden_size, target.traits().hidden_size);
  check_fit(text, "vocab_size", text.size("vocab_size"), target.traits().vocab_size);
  return std::make_unique<MtpHead>(loader, text, layer, split ? "" : "mtp.", target);
}

}  // namespace stretto
