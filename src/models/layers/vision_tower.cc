#include "models/layers/vision_tower.h"

#include <cmath>

#include "base/error.h"

namespace stretto {
namespace {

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

}  // namespace

class VisionTower::Layer {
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

VisionTower::VisionTower(Loader& loader, const std::string& prefix, const Config& config, const TargetTraits& text) {
  const Config vision = config.child("vision_config");
  const std::string tower = prefix + "vision_tower.";
  const int width = vision.size("hidden_size");
  const int heads = vision.size("num_attention_heads");
  const int table_size = vision.size("position_embedding_size", 10240);
  patch_pixels_ = vision.size("patch_size", 16);
  pool_ = vision.size("pooling_kernel_size", 3);
  if (table_size < pool_) fail("{}: position_embedding_size is less than pooling_kernel_size", vision.name());
  epsilon_ = vision.get<double>("rms_norm_eps", 1e-6);
  shape_ = checked_attention_shape(vision, heads, vision.size("num_key_value_heads", heads),
                                   vision.size("head_dim", width / heads));

  const auto token = [&](std::string_view key, Token fallback) {
    const Token value = config.get<int>(key, fallback);
    check_token(config, key, value, text.vocab_size);
    return value;
  };
  constexpr std::string_view kAttention = "use_bidirectional_attention";
  const Config language = text_config(config);
  traits_ = {.cell_pixels = patch_pixels_ * pool_,
             .max_cells = config.size("vision_soft_tokens_per_image", vision.size("default_output_length", 280)),
             .max_side_cells = table_size / pool_,
             .placeholder = token("image_token_id", 258880),
             .begin = token("boi_token_id", 255999),
             .end = token("eoi_token_id", 258882),
             .bidirectional = language.has(kAttention) || (text.canvas_length > 0 && !language.is_null(kAttention))};

  patch_projection_ = loader.matrix(tower + "patch_embedder.input_proj", width, 3 * patch_pixels_ * patch_pixels_);
  positions_ = loader.matrix(
      {.parts = {loader.weights.stack(tower + "patch_embedder.position_embedding_table", 2, table_size, width)}});
  const double theta = read_rope_theta(vision, rope_parameters(vision), 100);
  std::vector<float> frequencies(shape_.head_size / 4);
  for (size_t j = 0; j < frequencies.size(); ++j) frequencies[j] = std::pow(theta, -1.0 * j / frequencies.size());
  frequencies_ = loader.floats(frequencies);

  const LayerConfig layer{width, vision.size("intermediate_size"), shape_,
                          read_activation(vision, Activation::kGeluTanh),
                          vision.get<bool>("use_clipped_linears", false)};
  for (int i = 0; i < vision.size("num_hidden_layers"); ++i) {
    layers_.emplace_back(loader, strformat("{}encoder.layers.{}.", tower, i), layer);
  }
  if (vision.get<bool>("standardize", false)) {
    std_bias_ = loader.vector(tower + "std_bias", width);
    std_scale_ = loader.vector(tower + "std_scale", width);
  }
  text_row_cost_ = 1.0 * text.layers * text.hidden_size * text.hidden_size;
  projection_ = loader.matrix(prefix + "embed_vision.embedding_projection", text.hidden_size, width);
}

VisionTower::~VisionTower() = default;

// Attention is blind to the order of patches, so they are ordered for pooling: first the top left patch of every cell,
// then the next one of every cell, and so on.
Rows VisionTower::embed_patches(Pass& pass, const Image& image, Rotation& rotation) const {
  const int across = image.width / traits_.cell_pixels;
  const int cells = across * (image.height / traits_.cell_pixels);
  const int patches = cells * pool_ * pool_;
  std::vector<int32_t> columns(patches);
  std::vector<int32_t> rows(patches);
  std::vector<float> pixels;
  pixels.reserve(image.rgb.size());
  for (int patch = 0; patch < patches; ++patch) {
    const int cell = patch % cells;
    const int within = patch / cells;
    columns[patch] = cell % across * pool_ + within % pool_;
    rows[patch] = cell / across * pool_ + within / pool_;
    for (int y = rows[patch] * patch_pixels_; y < (rows[patch] + 1) * patch_pixels_; ++y) {
      const uint8_t* line = &image.rgb[3 * (static_cast<size_t>(y) * image.width + columns[patch] * patch_pixels_)];
      for (int i = 0; i < 3 * patch_pixels_; ++i) pixels.push_back(2 * (line[i] / 255.0F - 0.5F));
    }
  }

  Backend& backend = pass.backend;
  const int inputs = patch_projection_->inputs();
  const float* staged = backend.upload_input<float>(pixels).data;
  std::vector<const float*> starts(patches);
  for (int patch = 0; patch < patches; ++patch) starts[patch] = staged + static_cast<size_t>(patch) * inputs;
  const Rows input = pass.scratch.operand(patches, inputs);
  backend.gather(backend.upload_input<const float*>(starts), input);
  const Rows x = project(pass, input, *patch_projection_);

  const int half = shape_.head_size / 2;
  rotation = {pass.scratch.f32(patches, shape_.head_size), half};
  const Rows position = pass.scratch.f32(patches, x.width);
  for (const int axis : {0, 1}) {
    std::vector<int32_t>& indices = axis == 0 ? columns : rows;
    backend.rotary_angles(backend.upload_input<int32_t>(indices), frequencies_, 1,
                          rotation.angles.columns(axis * half, half));
    for (int32_t& index : indices) index += axis * positions_->outputs() / 2;
    backend.embed(*positions_, backend.upload_input<Token>(indices), 1, position);
    backend.combine({.a = x, .b = position, .out = x});
  }
  return x;
}

int VisionTower::layer_count() const { return static_cast<int>(layers_.size()); }

VisionTower::Encoding::Encoding(const VisionTower& tower, Backend& backend, const Image& image, HiddenRows out)
    : tower_(tower), image_(image), out_(std::move(out)), pass_(backend) {}

int VisionTower::Encoding::rows_per_layer() const {
  const double patches = out_.count() * tower_.pool_ * tower_.pool_;
  const double width = tower_.patch_projection_->outputs();
  return static_cast<int>(std::ceil(patches * width * width / tower_.text_row_cost_));
}

int VisionTower::Encoding::run(int layers) {
  Backend& backend = pass_.backend;
  const int count = std::min(layers, tower_.layer_count() - next_layer_);
  try {
    if (next_layer_ == 0) {
      x_ = tower_.embed_patches(pass_, image_, rotation_);
      const Rows memory = pass_.scratch.f32((x_.count + kPageSlots - 1) / kPageSlots,
                                            static_cast<int>(backend.page_layer_bytes(tower_.shape_) / sizeof(float)));
      for (int page = 0; page < memory.count; ++page) pages_.push_back(memory.slice(page, 1).data);
    }

    // Every patch sees every other, and each layer overwrites the KV of the one before.
    std::vector<KvRow> rows(x_.count);
    for (int patch = 0; patch < x_.count; ++patch) rows[patch] = {patch, 0, x_.count};
    const KvSegment segment{x_.count, pages_};
    const Attention attention{.plan = backend.plan_attention(tower_.shape_, {&segment, 1}, rows),
                              .normalize_v = true,
                              .epsilon = tower_.epsilon_,
                              .rotation = rotation_};
    for (int i = 0; i < count; ++i) tower_.layers_[next_layer_++].forward(pass_, attention, x_);
    if (done()) project_cells();
    backend.submit();
  } catch (...) {
    backend.abandon();
    throw;
  }
  backend.wait();
  return count;
}

void VisionTower::Encoding::project_cells() {
  Backend& backend = pass_.backend;
  const int cells = out_.count();
  const int patches_per_cell = tower_.pool_ * tower_.pool_;
  const Rows pooled = x_.slice(0, cells);
  for (int within = 1; within < patches_per_cell; ++within) {
    backend.combine({.a = pooled, .b = x_.slice(within * cells, cells), .out = pooled});
  }
  const float scale = std::sqrt(static_cast<float>(x_.width)) / patches_per_cell;
  backend.combine(
      {.a = pooled, .a_scale = scale, .b = tower_.std_bias_.rows.repeated(cells), .b_scale = -1, .out = pooled});
  if (const Rows& gain = tower_.std_scale_.rows)
    backend.gate({.x = pooled, .gate = gain.repeated(cells), .out = pooled});

  std::vector<float*> targets(cells);
  for (int cell = 0; cell < cells; ++cell) targets[cell] = out_.row(cell);
  const Rows projected = project(pass_, normed_operand(pass_, pooled, {}, tower_.epsilon_), *tower_.projection_);
  backend.scatter(projected, backend.upload_input<float*>(targets), 0);
}

}  // namespace stretto
