// Gemma's vision tower: from an image to the embeddings that stand for it in a prompt. It runs outside the pass.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "image/image.h"
#include "models/layers/layers.h"
#include "models/target.h"

namespace stretto {

struct VisionTraits {
  int cell_pixels = 0;  // Each square cell of an image becomes one token.
  int max_cells = 0;    // By default.
  int max_side_cells = 0;
  Token placeholder = kNoToken;  // It expands to `begin`, one placeholder per cell, and `end`.
  Token begin = kNoToken;
  Token end = kNoToken;
  bool bidirectional = false;  // Whether the cells of an image see each other.
};

class VisionTower {
 public:
  // `config` is the whole checkpoint's.
  VisionTower(Loader& loader, const std::string& prefix, const Config& config, const TargetTraits& text);
  ~VisionTower();

  const VisionTraits& traits() const { return traits_; }

  // Writes one row of `out` for each cell, in reading order. The sides of `image` are whole numbers of cells.
  void encode(Backend& backend, const Image& image, const HiddenRows& out) const;

 private:
  class Layer;

  Rows embed_patches(Pass& pass, const Image& image, Rotation& rotation) const;

  VisionTraits traits_;
  int patch_pixels_;
  int pool_;  // Patches along the side of a cell.
  float epsilon_;
  AttentionShape shape_;
  std::unique_ptr<Matrix> patch_projection_;
  std::unique_ptr<Matrix> positions_;  // The columns' table, then the rows'.
  DeviceFloats frequencies_;
  std::vector<Layer> layers_;
  DeviceFloats std_bias_;  // Optional, with `std_scale_`.
  DeviceFloats std_scale_;
  std::unique_ptr<Matrix> projection_;
};

}  // namespace stretto
