// What the vision towers share.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "image/image.h"
#include "models/layers/layers.h"

namespace stretto {

// An image cut into square patches, of which per_side x per_side make a cell. Attention is blind to the order of
// patches, so they are ordered for merging: first the top left patch of every cell, then the next one of every cell,
// and so on.
struct Patches {
  Patches(const Image& image, int patch_pixels, int per_side);

  // (level / 255 - mean) / deviation for each channel, as [patches, y, x, channel].
  std::vector<float> pixels(const std::array<float, 3>& mean, const std::array<float, 3>& deviation) const;

  const Image& image;
  int patch_pixels;
  std::vector<int32_t> columns;  // Of each patch.
  std::vector<int32_t> rows;
};

// Copies row-major host values to `out`, which is of any type.
void upload_rows(Pass& pass, std::span<const float> values, const Rows& out);

// The frequencies of one axis of a two-dimensional RoPE, which turns half of a head's pairs by each axis.
DeviceFloats axial_frequencies(Loader& loader, int head_size, double theta);
Rows axial_angles(Pass& pass, const Rows& frequencies, std::span<const int32_t> first, std::span<const int32_t> second);

// `<module>.weight` with `<module>.bias`.
Linear load_biased_linear(Loader& loader, const std::string& module, int outputs, int inputs);

// The text models need only the RMS norm, so this one subtracts the mean with other ops and then applies that.
class LayerNorm {
 public:
  LayerNorm(Loader& loader, const std::string& module, int width, float epsilon);

  void forward(Pass& pass, const Rows& x, const Rows& out) const;  // `out` is of any type, and may be `x`.
  Rows to_operand(Pass& pass, const Rows& x) const;

 private:
  float epsilon_;
  DeviceFloats weight_;
  DeviceFloats bias_;
  DeviceFloats ones_;
  std::unique_ptr<Matrix> sum_;  // A row of ones.
};

}  // namespace stretto
