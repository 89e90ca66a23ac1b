#include "models/layers/vision_parts.h"

#include <cmath>

#include "base/floats.h"

namespace stretto {

Patches::Patches(const Image& image, int patch_pixels, int per_side) : image(image), patch_pixels(patch_pixels) {
  const int across = image.width / (patch_pixels * per_side);
  const int cells = across * (image.height / (patch_pixels * per_side));
  for (int within = 0; within < per_side * per_side; ++within) {
    for (int cell = 0; cell < cells; ++cell) {
      columns.push_back(cell % across * per_side + within % per_side);
      rows.push_back(cell / across * per_side + within / per_side);
    }
  }
}

std::vector<float> Patches::pixels(const std::array<float, 3>& mean, const std::array<float, 3>& deviation) const {
  std::vector<float> values;
  values.reserve(image.rgb.size());
  for (size_t patch = 0; patch < rows.size(); ++patch) {
    for (int y = rows[patch] * patch_pixels; y < (rows[patch] + 1) * patch_pixels; ++y) {
      const uint8_t* line = &image.rgb[3 * (static_cast<size_t>(y) * image.width + columns[patch] * patch_pixels)];
      for (int i = 0; i < 3 * patch_pixels; ++i) values.push_back((line[i] / 255.0F - mean[i % 3]) / deviation[i % 3]);
    }
  }
  return values;
}

void upload_rows(Pass& pass, std::span<const float> values, const Rows& out) {
  const float* staged = pass.backend.upload_input<float>(values).data;
  std::vector<const float*> starts(out.count);
  for (int row = 0; row < out.count; ++row) starts[row] = staged + static_cast<size_t>(row) * out.width;
  pass.backend.gather(pass.backend.upload_input<const float*>(starts), out);
}

DeviceFloats axial_frequencies(Loader& loader, int head_size, double theta) {
  std::vector<float> frequencies(head_size / 4);
  for (size_t j = 0; j < frequencies.size(); ++j) frequencies[j] = std::pow(theta, -1.0 * j / frequencies.size());
  return loader.floats(frequencies);
}

Rows axial_angles(Pass& pass, const Rows& frequencies, std::span<const int32_t> first,
                  std::span<const int32_t> second) {
  const int half = 2 * frequencies.width;
  const Rows angles = pass.scratch.f32(static_cast<int>(first.size()), 2 * half);
  pass.backend.rotary_angles(pass.backend.upload_input(first), frequencies, 1, angles.columns(0, half));
  pass.backend.rotary_angles(pass.backend.upload_input(second), frequencies, 1, angles.columns(half, half));
  return angles;
}

Linear load_biased_linear(Loader& loader, const std::string& module, int outputs, int inputs) {
  return {loader.matrix(module, outputs, inputs), loader.vector(module + ".bias", outputs)};
}

LayerNorm::LayerNorm(Loader& loader, const std::string& module, int width, float epsilon)
    : epsilon_(epsilon),
      weight_(loader.norm(module, width)),
      bias_(loader.vector(module + ".bias", width)),
      ones_(loader.floats(std::vector<float>(width, 1))) {
  const auto ones = std::make_shared<const std::vector<uint16_t>>(width, to_bf16(1));
  WeightView view{.format = WeightFormat::kBf16, .rows = 1, .cols = width};
  view.values = {reinterpret_cast<const std::byte*>(ones->data()), width * sizeof(uint16_t)};
  view.owner = ones;
  sum_ = loader.matrix({.parts = {view}});
}

void LayerNorm::forward(Pass& pass, const Rows& x, const Rows& out) const {
  const Scratch::Scope scope(pass.scratch);
  const Rows sums = project(pass, stretto::to_operand(pass, x), *sum_);
  const Rows y = pass.scratch.f32(x.count, x.width);
  pass.backend.gate({.x = ones_.rows.repeated(x.count), .gate = sums, .out = y});
  pass.backend.combine({.a = x, .b = y, .b_scale = -1.0F / x.width, .out = y});
  pass.backend.norm({.x = y, .weight = weight_, .epsilon = epsilon_, .out = y});
  pass.backend.combine({.a = y, .b = bias_.rows.repeated(x.count), .out = out});
}

Rows LayerNorm::to_operand(Pass& pass, const Rows& x) const {
  const Rows out = pass.scratch.operand(x.count, x.width);
  forward(pass, x, out);
  return out;
}

}  // namespace stretto
