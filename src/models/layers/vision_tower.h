// Gemma's vision tower: from an image to the embeddings that stand for it in a prompt. It runs outside the pass.
#pragma once

#include <functional>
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

  // The size at which the tower takes an image, as at most `budget` cells. If empty, every image fills the budget.
  std::function<ImageSize(ImageSize original, int budget)> fit;
};

class VisionTower {
 public:
  // `config` is the whole checkpoint's.
  VisionTower(Loader& loader, const std::string& prefix, const Config& config, const TargetTraits& text);
  ~VisionTower();

  const VisionTraits& traits() const { return traits_; }

  // The work on one image, which can be spread over several steps of the scheduler.
  class Encoding {
   public:
    // It writes one row of `out` for each cell, in reading order. The sides of `image` are whole numbers of cells.
    Encoding(const VisionTower& tower, Backend& backend, const Image& image, HiddenRows out);

    // About how many rows of the language model's prefill cost as much as one layer of the tower.
    int rows_per_layer() const;

    // Runs up to this many more layers, and returns how many ran.
    int run(int layers);
    bool done() const { return next_layer_ == tower_.layer_count(); }

   private:
    void project_cells();

    const VisionTower& tower_;
    const Image& image_;
    HiddenRows out_;
    Pass pass_;  // For its scratch, which is large and needed only for this image.
    Rows x_;     // [patches, width].
    Rotation rotation_;
    std::vector<std::byte*> pages_;
    int next_layer_ = 0;
  };

 private:
  class Layer;

  int layer_count() const;
  Rows embed_patches(Pass& pass, const Image& image, Rotation& rotation) const;

  VisionTraits traits_;
  int patch_pixels_;
  int pool_;              // Patches along the side of a cell.
  double text_row_cost_;  // Layers times width squared, of the language model.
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
