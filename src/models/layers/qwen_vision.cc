#include "models/layers/qwen_vision.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/file.h"
#include "models/layers/vision_parts.h"

namespace stretto {
namespace {

constexpr float kEpsilon = 1e-6F;
constexpr int kMaxCells = 16384;
constexpr std::string_view kMlxPrefix = "vision_tower.";

Config read_processor(const std::filesystem::path& folder) {
  const auto load = [&](const char* name) {
    return !folder.empty() && is_file(folder / name) ? Config::load(folder / name) : Config();
  };
  const Config all = load("processor_config.json");
  return all.has("image_processor") ? all.child("image_processor") : load("preprocessor_config.json");
}

std::array<float, 3> read_channels(const Config& processor, const char* key, double least) {
  const Json values = processor.json().value(key, Json{0.5, 0.5, 0.5});
  const auto fits = [least](const Json& value) { return value.is_number() && value >= least && value <= 1; };
  if (!values.is_array() || values.size() != 3 || !std::ranges::all_of(values, fits)) {
    fail("{}: {} must be three numbers from {} to 1", processor.name(), key, least);
  }
  return values.get<std::array<float, 3>>();
}

// An image keeps its size, rounded to whole cells, unless that is outside the limits on its area. The arithmetic is in
// the order of transformers', which decides a side that lands on a whole number of cells.
ImageSize fit_near_own_size(ImageSize image, int cell, double min_pixels, int max_cells) {
  const double pixels = 1.0 * image.width * image.height;
  const double max_pixels = 1.0 * max_cells * cell * cell;
  double columns = std::nearbyint(1.0 * image.width / cell);
  double rows = std::nearbyint(1.0 * image.height / cell);
  if (columns * rows * cell * cell < std::min(min_pixels, max_pixels)) {
    const double growth = std::sqrt(min_pixels / pixels);
    columns = std::ceil(image.width * growth / cell);
    rows = std::ceil(image.height * growth / cell);
  }
  if (columns * rows > max_cells) {
    const double shrinkage = std::sqrt(pixels / max_pixels);
    columns = std::clamp<double>(std::floor(image.width / shrinkage / cell), 1, max_cells);
    rows = std::clamp<double>(std::floor(image.height / shrinkage / cell), 1, max_cells);
  }
  return {static_cast<int>(columns) * cell, static_cast<int>(rows) * cell};
}

// The patch embedding is a convolution over several frames of a video. An image is the same frame each time, so the
// frames' kernels add up to one matrix, [width, y, x, channel].
WeightView read_patch_kernel(Weights& weights, const std::string& prefix, int width, int patch, int frames) {
  const bool channels_last = prefix == kMlxPrefix;
  const std::vector<float> kernel = weights.floats(
      prefix + "patch_embed.proj.weight", channels_last ? std::vector<int64_t>{width, frames, patch, patch, 3}
                                                        : std::vector<int64_t>{width, 3, frames, patch, patch});
  const size_t area = static_cast<size_t>(patch) * patch;
  const auto sums = std::make_shared<std::vector<float>>(width * area * 3);
  for (size_t i = 0; i < kernel.size(); ++i) {
    const size_t output = i / (3 * frames * area);
    const size_t input = channels_last ? i % (3 * area) : i % area * 3 + i / (frames * area) % 3;
    (*sums)[output * 3 * area + input] += kernel[i];
  }
  WeightView view{.format = WeightFormat::kF32, .rows = width, .cols = 3 * patch * patch};
  view.values = {reinterpret_cast<const std::byte*>(sums->data()), view.cols * sizeof(float)};
  view.owner = sums;
  return view;
}

// The merger's GELU is the exact one, x * Phi(x), which no back end has, and the tanh form is up to 5e-4 away from it.
// With a longer polynomial, x * sigmoid(x * p(x^2)) is within 6e-6. `ones` is a row of ones.
Rows exact_gelu(Pass& pass, const Rows& x, const Rows& ones) {
  constexpr float kCoefficients[] = {1.4399143e-6F, -4.6056837e-5F, -3.3680529e-4F, 7.3109802e-2F, 1.5955656F};
  constexpr float kLargestSquare = 25;  // The fit ends here, where the sigmoid has reached 0 or 1.
  const Rows square = pass.scratch.f32(x.count, x.width);
  const Rows sum = pass.scratch.f32(x.count, x.width);
  const Rows one = ones.repeated(x.count);
  pass.backend.gate({.x = x, .gate = x, .out = square});
  pass.backend.combine({.a = square, .out = square, .high = kLargestSquare});
  pass.backend.combine({.a = one, .a_scale = kCoefficients[0], .out = sum});
  for (const float coefficient : std::span(kCoefficients).subspan(1)) {
    pass.backend.gate({.x = sum, .gate = square, .out = sum});
    pass.backend.combine({.a = sum, .b = one, .b_scale = coefficient, .out = sum});
  }
  pass.backend.gate({.x = sum, .gate = x, .out = sum});
  const Rows out = pass.scratch.operand(x.count, x.width);
  pass.backend.gate({.x = x, .gate = sum, .activation = Activation::kSigmoid, .out = out});
  return out;
}

class QwenTower final : public VisionTower {
 public:
  QwenTower(Loader& loader, const std::string& prefix, const Config& vision, const Config& processor,
            const std::array<Token, 3>& tokens, const TargetTraits& text)
      : VisionTower(read_dimensions(vision), text),
        mean_(read_channels(processor, "image_mean", 0)),
        deviation_(read_channels(processor, "image_std", 0.001)),
        activation_(read_activation(vision, Activation::kGeluTanh)),
        merger_norm_(loader, prefix + "merger.norm", dimensions_.width, kEpsilon) {
    const int width = dimensions_.width;
    const int cell = traits_.cell_pixels;
    const Config area = processor.child("size");  // Despite their names, its two "edges" are numbers of pixels.
    const int min_pixels = processor.size("min_pixels", area.size("shortest_edge", 65536));
    const int max_pixels = processor.get("max_pixels", area.get("longest_edge", 1 << 24));
    traits_.max_cells = std::clamp(max_pixels / (cell * cell), 1, kMaxCells);
    traits_.max_side_cells = kMaxCells;
    traits_.begin = tokens[0];
    traits_.placeholder = tokens[1];
    traits_.end = tokens[2];
    traits_.fit = [=](ImageSize image, int budget) { return fit_near_own_size(image, cell, min_pixels, budget); };

    const int frames = vision.size("temporal_patch_size", 2);
    patch_projection_ = {
        loader.matrix({.parts = {read_patch_kernel(loader.weights, prefix, width, dimensions_.patch_pixels, frames)}}),
        loader.vector(prefix + "patch_embed.proj.bias", width)};
    positions_ = loader.matrix(prefix + "pos_embed", vision.size("num_position_embeddings", 2304), width);
    frequencies_ = axial_frequencies(loader, dimensions_.attention.head_size,
                                     read_rope_theta(vision, rope_parameters(vision), 1e4));

    const int inner = vision.size("intermediate_size", 4304);
    const SelfAttentionOptions attention{
        .input_size = width, .output_size = width, .bias = true, .names = {.fused_qkv = "qkv", .o_proj = "proj"}};
    for (int i = 0; i < dimensions_.layers; ++i) {
      const std::string layer = strformat("{}blocks.{}.", prefix, i);
      layers_.push_back({LayerNorm(loader, layer + "norm1", width, kEpsilon),
                         SelfAttention(loader, layer + "attn.", dimensions_.attention, 0, attention),
                         LayerNorm(loader, layer + "norm2", width, kEpsilon),
                         load_biased_linear(loader, layer + "mlp.linear_fc1", inner, width),
                         load_biased_linear(loader, layer + "mlp.linear_fc2", width, inner)});
    }
    const int merged = width * dimensions_.per_side * dimensions_.per_side;
    merger_up_ = load_biased_linear(loader, prefix + "merger.linear_fc1", merged, merged);
    merger_down_ = load_biased_linear(loader, prefix + "merger.linear_fc2", text.hidden_size, merged);
    ones_ = loader.floats(std::vector<float>(std::max(inner, merged), 1));
  }

 private:
  struct Layer {
    LayerNorm attention_norm;
    SelfAttention attention;
    LayerNorm mlp_norm;
    Linear up;
    Linear down;
  };

  static Dimensions read_dimensions(const Config& vision) {
    const int width = vision.size("hidden_size", 1152);
    const int heads = vision.size("num_heads", 16);
    return {.patch_pixels = vision.size("patch_size", 16),
            .per_side = vision.size("spatial_merge_size", 2),
            .width = width,
            .layers = vision.size("depth", 27),
            .attention = checked_attention_shape(vision, heads, heads, width / heads)};
  }

  Rows embed_patches(Pass& pass, const Image& image, Rotation& rotation) const override {
    const Patches patches(image, dimensions_.patch_pixels, dimensions_.per_side);
    rotation = {axial_angles(pass, frequencies_, patches.rows, patches.columns), dimensions_.attention.head_size};
    const Rows x = pass.scratch.f32(rotation.angles.count, dimensions_.width);
    const Scratch::Scope scope(pass.scratch);
    const Rows input = pass.scratch.operand(x.count, patch_projection_.weights->inputs());
    upload_rows(pass, patches.pixels(mean_, deviation_), input);
    patch_projection_.forward(pass, input, x, /*accumulate=*/false);
    add_positions(pass, patches, x);
    return x;
  }

  // The learned table is a square, which is stretched over the image by bilinear interpolation, corner to corner.
  void add_positions(Pass& pass, const Patches& patches, const Rows& x) const {
    const int side = static_cast<int>(std::sqrt(positions_->outputs()));
    const auto neighbour = [&](int patch, int pixels, bool after) {
      const float at = static_cast<float>(patch * (side - 1)) / std::max(pixels / patches.patch_pixels - 1, 1);
      const int before = static_cast<int>(at);
      return after ? std::pair(std::min(before + 1, side - 1), at - before) : std::pair(before, 1 - (at - before));
    };
    const Rows position = pass.scratch.f32(x.count, x.width);
    const Rows weight = pass.scratch.f32(x.count, 1);
    std::vector<Token> entries(x.count);
    std::vector<float> weights(x.count);
    for (int corner = 0; corner < 4; ++corner) {
      for (int i = 0; i < x.count; ++i) {
        const auto [row, row_weight] = neighbour(patches.rows[i], patches.image.height, corner >= 2);
        const auto [column, column_weight] = neighbour(patches.columns[i], patches.image.width, corner % 2 == 1);
        entries[i] = row * side + column;
        weights[i] = row_weight * column_weight;
      }
      upload_rows(pass, weights, weight);
      pass.backend.embed(*positions_, pass.backend.upload_input<Token>(entries), 1, position);
      pass.backend.gate({.x = position, .gate = weight, .out = position});
      pass.backend.combine({.a = x, .b = position, .out = x});
    }
  }

  void run_layer(Pass& pass, int index, Attention shared, const Rows& x) const override {
    const Layer& layer = layers_[index];
    {
      const Scratch::Scope scope(pass.scratch);
      shared.scale = 1 / std::sqrt(static_cast<float>(dimensions_.attention.head_size));
      const Rows attended = layer.attention.forward(pass, shared, layer.attention_norm.to_operand(pass, x));
      layer.attention.o_proj().add_to(pass, attended, x);
    }
    // A large image has tens of thousands of patches, so the MLP's wide activations are made a slice at a time.
    constexpr int kSliceRows = 4096;
    for (int first = 0; first < x.count; first += kSliceRows) {
      const Scratch::Scope scope(pass.scratch);
      const Rows slice = x.slice(first, std::min(kSliceRows, x.count - first));
      const Rows up = layer.up.forward(pass, layer.mlp_norm.to_operand(pass, slice));
      const Rows inner = pass.scratch.operand(up.count, up.width);
      pass.backend.gate({.x = ones_.rows.columns(0, up.width).repeated(up.count),
                         .gate = up,
                         .activation = activation_,
                         .out = inner});
      layer.down.add_to(pass, inner, slice);
    }
  }

  Rows merge_patches(Pass& pass, const Rows& x, int cells) const override {
    const Rows merged = pass.scratch.operand(cells, merger_up_.weights->inputs());
    for (int within = 0; within < x.count / cells; ++within) {
      merger_norm_.forward(pass, x.slice(within * cells, cells), merged.columns(within * x.width, x.width));
    }
    const Rows up = merger_up_.forward(pass, merged);
    return merger_down_.forward(pass, exact_gelu(pass, up, ones_.rows.columns(0, up.width)));
  }

  std::array<float, 3> mean_;
  std::array<float, 3> deviation_;
  Activation activation_;
  Linear patch_projection_;
  std::unique_ptr<Matrix> positions_;
  DeviceFloats frequencies_;
  std::vector<Layer> layers_;
  LayerNorm merger_norm_;
  Linear merger_up_;
  Linear merger_down_;
  DeviceFloats ones_;  // Gating these applies an activation alone.
};

}  // namespace

std::unique_ptr<VisionTower> load_qwen_vision(Loader& loader, const Config& config, const std::filesystem::path& folder,
                                              const TargetTraits& text) {
  const std::string prefix =
      find_prefix(loader.weights, {"vision_tower.", "model.language_model.visual.", "model.visual."});
  // Text-only conversions drop the tower, and may keep its config.
  if (loader.weights.has_prefix("") && !loader.weights.has_prefix(prefix)) return nullptr;

  const Config vision = config.child("vision_config");
  const std::array tokens = {config.get("vision_start_token_id", 248053), config.get("image_token_id", 248056),
                             config.get("vision_end_token_id", 248054)};
  const auto in_vocabulary = [&](Token token) { return token >= 0 && token < text.vocab_size; };
  if (!vision.json().empty() && std::ranges::all_of(tokens, in_vocabulary)) {
    return std::make_unique<QwenTower>(loader, prefix, vision, read_processor(folder), tokens, text);
  }
  if (loader.weights.has_prefix(prefix)) {
    warn_once(strformat("{} lacks vision_config or image tokens within the vocabulary, so the model takes no images",
                        config.name()));
  }
  loader.weights.skip([&](std::string_view tensor) { return tensor.starts_with(prefix); });
  return nullptr;
}

}  // namespace stretto
