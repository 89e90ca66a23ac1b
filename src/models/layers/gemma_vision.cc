#include "models/layers/gemma_vision.h"

#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "models/layers/vision_parts.h"

namespace stretto {
namespace {

void read_image_tokens(const Config& config, const TargetTraits& text, bool bidirectional_by_default,
                       VisionTraits& traits) {
  const auto token = [&](std::string_view key, Token fallback) {
    const Token value = config.get<int>(key, fallback);
    check_token(config, key, value, text.vocab_size);
    return value;
  };
  traits.placeholder = token("image_token_id", 258880);
  traits.begin = token("boi_token_id", 255999);
  traits.end = token("eoi_token_id", 258882);
  constexpr std::string_view kAttention = "use_bidirectional_attention";
  const Config language = text_config(config);
  traits.bidirectional = language.has(kAttention) || (bidirectional_by_default && !language.is_null(kAttention));
}

// x += the table's row for each index.
void add_positions(Pass& pass, const Matrix& table, std::span<const int32_t> indices, const Rows& x) {
  const Scratch::Scope scope(pass.scratch);
  const Rows position = pass.scratch.f32(x.count, x.width);
  pass.backend.embed(table, pass.backend.upload_input(indices), 1, position);
  pass.backend.combine({.a = x, .b = position, .out = x});
}

// A projection whose input and output the small Gemma models clamp.
class ClippedLinear {
 public:
  ClippedLinear(Loader& loader, const std::string& module, int rows, int cols, bool clipped)
      : weights_(loader.matrix(module + ".linear", rows, cols)), clipped_(clipped) {
    if (!clipped) {
      loader.weights.skip([&](std::string_view tensor) {
        return tensor.starts_with(module) && (tensor.ends_with("put_min") || tensor.ends_with("put_max"));
      });
      return;
    }
    const auto bound = [&](const char* name) { return loader.weights.floats(module + name, {}).front(); };
    input_ = {bound(".input_min"), bound(".input_max")};
    output_ = {bound(".output_min"), bound(".output_max")};
  }

  Rows forward(Pass& pass, const Rows& x) const {
    if (!clipped_) return project(pass, x, *weights_);
    const Rows input = pass.scratch.operand(x.count, x.width);
    pass.backend.combine({.a = x, .out = input, .low = input_.first, .high = input_.second});
    const Rows out = project(pass, input, *weights_);
    pass.backend.combine({.a = out, .out = out, .low = output_.first, .high = output_.second});
    return out;
  }

 private:
  std::unique_ptr<Matrix> weights_;
  bool clipped_;
  std::pair<float, float> input_;
  std::pair<float, float> output_;
};

struct LayerConfig {
  int width = 0;
  int intermediate_size = 0;
  AttentionShape shape;
  Activation activation = Activation::kGeluTanh;
  bool clipped = false;
};

class Layer {
 public:
  Layer(Loader& loader, const std::string& prefix, const LayerConfig& c)
      : activation_(c.activation),
        input_norm_(loader.norm(prefix + "input_layernorm", c.width)),
        q_(loader, prefix + "self_attn.q_proj", c.shape.heads * c.shape.head_size, c.width, c.clipped),
        k_(loader, prefix + "self_attn.k_proj", c.shape.kv_heads * c.shape.head_size, c.width, c.clipped),
        v_(loader, prefix + "self_attn.v_proj", c.shape.kv_heads * c.shape.head_size, c.width, c.clipped),
        q_norm_(loader.norm(prefix + "self_attn.q_norm", c.shape.head_size)),
        k_norm_(loader.norm(prefix + "self_attn.k_norm", c.shape.head_size)),
        o_(loader, prefix + "self_attn.o_proj", c.width, c.shape.heads * c.shape.head_size, c.clipped),
        post_attention_norm_(loader.norm(prefix + "post_attention_layernorm", c.width)),
        pre_feedforward_norm_(loader.norm(prefix + "pre_feedforward_layernorm", c.width)),
        gate_(loader, prefix + "mlp.gate_proj", c.intermediate_size, c.width, c.clipped),
        up_(loader, prefix + "mlp.up_proj", c.intermediate_size, c.width, c.clipped),
        down_(loader, prefix + "mlp.down_proj", c.width, c.intermediate_size, c.clipped),
        post_feedforward_norm_(loader.norm(prefix + "post_feedforward_layernorm", c.width)) {}

  void forward(Pass& pass, Attention op, const Rows& x) const {
    const Scratch::Scope scope(pass.scratch);
    const auto add_normed = [&](const Rows& branch, const Rows& weight) {
      pass.backend.norm({.x = branch, .weight = weight, .epsilon = op.epsilon, .out = x, .residual = x});
    };
    const Rows u = normed_operand(pass, x, input_norm_, op.epsilon);
    op.q = q_.forward(pass, u);
    op.k = k_.forward(pass, u);
    op.v = v_.forward(pass, u);
    op.q_norm = q_norm_;
    op.k_norm = k_norm_;
    op.out = pass.scratch.operand(x.count, op.q.width);
    pass.backend.attention(op);
    add_normed(o_.forward(pass, op.out), post_attention_norm_);

    const Rows w = normed_operand(pass, x, pre_feedforward_norm_, op.epsilon);
    const Rows up = up_.forward(pass, w);
    const Rows inner = pass.scratch.operand(x.count, up.width);
    pass.backend.gate({.x = up, .gate = gate_.forward(pass, w), .activation = activation_, .out = inner});
    add_normed(down_.forward(pass, inner), post_feedforward_norm_);
  }

 private:
  Activation activation_;
  DeviceFloats input_norm_;
  ClippedLinear q_, k_, v_;
  DeviceFloats q_norm_, k_norm_;
  ClippedLinear o_;
  DeviceFloats post_attention_norm_, pre_feedforward_norm_;
  ClippedLinear gate_, up_, down_;
  DeviceFloats post_feedforward_norm_;
};

class GemmaTower final : public VisionTower {
 public:
  GemmaTower(Loader& loader, const std::string& prefix, const Config& config, const Config& vision,
             const TargetTraits& text)
      : VisionTower(read_dimensions(vision), text), epsilon_(vision.get<double>("rms_norm_eps", 1e-6)) {
    const std::string tower = prefix + "vision_tower.";
    const int width = dimensions_.width;
    const int table_size = vision.size("position_embedding_size", 10240);
    if (table_size < dimensions_.per_side)
      fail("{}: position_embedding_size is less than pooling_kernel_size", vision.name());
    traits_.max_cells = config.size("vision_soft_tokens_per_image", vision.size("default_output_length", 280));
    traits_.max_side_cells = table_size / dimensions_.per_side;
    read_image_tokens(config, text, /*bidirectional_by_default=*/text.canvas_length > 0, traits_);

    patch_projection_ = loader.matrix(tower + "patch_embedder.input_proj", width,
                                      3 * dimensions_.patch_pixels * dimensions_.patch_pixels);
    positions_ = loader.matrix(
        {.parts = {loader.weights.stack(tower + "patch_embedder.position_embedding_table", 2, table_size, width)}});
    frequencies_ = axial_frequencies(loader, dimensions_.attention.head_size,
                                     read_rope_theta(vision, rope_parameters(vision), 100));

    const LayerConfig layer{width, vision.size("intermediate_size"), dimensions_.attention,
                            read_activation(vision, Activation::kGeluTanh),
                            vision.get<bool>("use_clipped_linears", false)};
    for (int i = 0; i < dimensions_.layers; ++i) {
      layers_.emplace_back(loader, strformat("{}encoder.layers.{}.", tower, i), layer);
    }
    if (vision.get<bool>("standardize", false)) {
      std_bias_ = loader.vector(tower + "std_bias", width);
      std_scale_ = loader.vector(tower + "std_scale", width);
    }
    projection_ = loader.matrix(prefix + "embed_vision.embedding_projection", text.hidden_size, width);
  }

 private:
  static Dimensions read_dimensions(const Config& vision) {
    const int width = vision.size("hidden_size");
    const int heads = vision.size("num_attention_heads");
    return {.patch_pixels = vision.size("patch_size", 16),
            .per_side = vision.size("pooling_kernel_size", 3),
            .width = width,
            .layers = vision.size("num_hidden_layers"),
            .attention = checked_attention_shape(vision, heads, vision.size("num_key_value_heads", heads),
                                                 vision.size("head_dim", width / heads))};
  }

  Rows embed_patches(Pass& pass, const Image& image, Rotation& rotation) const override {
    Patches patches(image, dimensions_.patch_pixels, dimensions_.per_side);
    rotation = {axial_angles(pass, frequencies_, patches.columns, patches.rows), dimensions_.attention.head_size / 2};
    const Rows input = pass.scratch.operand(rotation.angles.count, patch_projection_->inputs());
    upload_rows(pass, patches.pixels({0.5F, 0.5F, 0.5F}, {0.5F, 0.5F, 0.5F}), input);
    const Rows x = project(pass, input, *patch_projection_);
    for (int32_t& row : patches.rows) row += positions_->outputs() / 2;
    add_positions(pass, *positions_, patches.columns, x);
    add_positions(pass, *positions_, patches.rows, x);
    return x;
  }

  void run_layer(Pass& pass, int index, Attention shared, const Rows& x) const override {
    shared.normalize_v = true;
    shared.epsilon = epsilon_;
    layers_[index].forward(pass, shared, x);
  }

  Rows merge_patches(Pass& pass, const Rows& x, int cells) const override {
    const int patches_per_cell = x.count / cells;
    const Rows pooled = x.slice(0, cells);
    for (int within = 1; within < patches_per_cell; ++within) {
      pass.backend.combine({.a = pooled, .b = x.slice(within * cells, cells), .out = pooled});
    }
    const float scale = std::sqrt(static_cast<float>(x.width)) / patches_per_cell;
    pass.backend.combine(
        {.a = pooled, .a_scale = scale, .b = std_bias_.rows.repeated(cells), .b_scale = -1, .out = pooled});
    if (std_scale_.rows) pass.backend.gate({.x = pooled, .gate = std_scale_.rows.repeated(cells), .out = pooled});
    return project(pass, normed_operand(pass, pooled, {}, epsilon_), *projection_);
  }

  float epsilon_;
  std::unique_ptr<Matrix> patch_projection_;
  std::unique_ptr<Matrix> positions_;  // The columns' table, then the rows'.
  DeviceFloats frequencies_;
  std::vector<Layer> layers_;
  DeviceFloats std_bias_;  // Optional, with `std_scale_`.
  DeviceFloats std_scale_;
  std::unique_ptr<Matrix> projection_;
};

// The unified Gemma 4 has no layers for images: each cell is one patch, which it projects straight to a token.
class UnifiedEmbedder final : public VisionTower {
 public:
  UnifiedEmbedder(Loader& loader, const std::string& embedder, const std::string& projection, const Config& config,
                  const Config& vision, const TargetTraits& text)
      : VisionTower({.patch_pixels = vision.size("patch_size", 16) * vision.size("pooling_kernel_size", 3),
                     .per_side = 1,
                     .width = vision.size("mm_embed_dim", 3840)},
                    text),
        epsilon_(vision.get<double>("rms_norm_eps", 1e-6)),
        inputs_(3 * traits_.cell_pixels * traits_.cell_pixels),
        pixel_norm_(loader, embedder + "patch_ln1", inputs_, kNormEpsilon),
        dense_(load_biased_linear(loader, embedder + "patch_dense", dimensions_.width, inputs_)),
        dense_norm_(loader, embedder + "patch_ln2", dimensions_.width, kNormEpsilon),
        position_norm_(loader, embedder + "pos_norm", dimensions_.width, kNormEpsilon),
        projection_(loader.matrix(projection, text.hidden_size, dimensions_.width)) {
    traits_.max_cells = vision.size("num_soft_tokens", 280);
    traits_.max_side_cells = vision.size("mm_posemb_size", 1120);
    read_image_tokens(config, text, /*bidirectional_by_default=*/true, traits_);
    positions_ = loader.matrix(
        {.parts = {loader.weights.stack(embedder + "pos_embedding", traits_.max_side_cells, 2, dimensions_.width)}});
  }

 private:
  static constexpr float kNormEpsilon = 1e-5F;

  Rows embed_patches(Pass& pass, const Image& image, Rotation& /*rotation*/) const override {
    Patches patches(image, dimensions_.patch_pixels, 1);
    std::vector<float> pixels = patches.pixels({0, 0, 0}, {1, 1, 1});
    // A flat patch has no variance, so the norm would magnify any error in a mean that a GPU took in BF16.
    for (auto patch = pixels.begin(); patch != pixels.end(); patch += inputs_) {
      const auto mean = static_cast<float>(std::accumulate(patch, patch + inputs_, 0.0) / inputs_);
      for (float& value : std::span(patch, inputs_)) value -= mean;
    }
    const Rows input = pass.scratch.f32(static_cast<int>(patches.rows.size()), inputs_);
    upload_rows(pass, pixels, input);
    const Rows x = dense_.forward(pass, pixel_norm_.to_operand(pass, input));
    dense_norm_.forward(pass, x, x);
    for (int32_t& column : patches.columns) column = 2 * column;
    for (int32_t& row : patches.rows) row = 2 * row + 1;
    add_positions(pass, *positions_, patches.columns, x);
    add_positions(pass, *positions_, patches.rows, x);
    return x;
  }

  void run_layer(Pass& /*pass*/, int /*index*/, Attention /*shared*/, const Rows& /*x*/) const override {}

  Rows merge_patches(Pass& pass, const Rows& x, int /*cells*/) const override {
    position_norm_.forward(pass, x, x);
    return project(pass, normed_operand(pass, x, {}, epsilon_), *projection_);
  }

  float epsilon_;
  int inputs_;
  LayerNorm pixel_norm_;
  Linear dense_;
  LayerNorm dense_norm_;
  std::unique_ptr<Matrix> positions_;  // For each index, a column's row and then a row's.
  LayerNorm position_norm_;
  std::unique_ptr<Matrix> projection_;
};

}  // namespace

std::unique_ptr<VisionTower> load_gemma_vision(Loader& loader, const std::string& prefix, const Config& config,
                                               const TargetTraits& text) {
  // Text-only conversions drop the tower, and may keep its config.
  const auto dropped = [&](const std::string& module) {
    return loader.weights.has_prefix("") && !loader.weights.has_prefix(module);
  };
  const Config vision = config.child("vision_config");
  if (config.get<std::string>("model_type") != "gemma4_unified") {
    if (!vision.has("hidden_size") || dropped(prefix + "vision_tower.")) return nullptr;
    return std::make_unique<GemmaTower>(loader, prefix, config, vision, text);
  }

  // transformers renames the published tensors as it loads them, and can save either set of names.
  const bool renamed = loader.weights.has_prefix(prefix + "embed_vision.patch_dense.");
  const std::string embedder = prefix + (renamed ? "embed_vision." : "vision_embedder.");
  const std::string projection =
      prefix + (renamed ? "embed_vision.multimodal_embedder." : "embed_vision.") + "embedding_projection";
  if (vision.json().empty() || dropped(embedder)) {
    loader.weights.skip([&](std::string_view tensor) { return tensor.starts_with(projection); });
    return nullptr;
  }
  return std::make_unique<UnifiedEmbedder>(loader, embedder, projection, config, vision, text);
}

}  // namespace stretto
