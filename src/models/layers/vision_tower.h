// From an image to the embeddings that stand for it in a prompt. A tower runs outside the language model's passes.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>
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

// A tower embeds an image's patches, runs layers in which every patch sees every other, and merges each cell's patches
// into one row of the language model's width.
class VisionTower {
 public:
  virtual ~VisionTower() = default;

  const VisionTraits& traits() const { return traits_; }

  // The work on one image, which can be spread over several steps of the scheduler.
  class Encoding {
   public:
    // It writes one row of `out` for each cell, in reading order. The sides of `image` are whole numbers of cells.
    Encoding(const VisionTower& tower, Backend& backend, const Image& image, HiddenRows out);

    // About how many rows of the language model's prefill cost as much as one layer of the tower.
    int rows_per_layer() const;

    // Runs up to this many more layers, and returns how many ran. A tower without layers counts as one.
    int run(int layers);
    bool done() const { return done_; }

   private:
    void run_layers(int count);

    const VisionTower& tower_;
    const Image& image_;
    HiddenRows out_;
    Pass pass_;  // For its scratch, which is large and needed only for this image.
    Rows x_;     // [patches, width].
    Rotation rotation_;
    std::vector<std::byte*> pages_;
    int next_layer_ = 0;
    bool done_ = false;
  };

 protected:
  struct Dimensions {
    int patch_pixels = 0;
    int per_side = 0;  // Patches along the side of a cell.
    int width = 0;
    int layers = 0;
    AttentionShape attention;
  };

  VisionTower(const Dimensions& dimensions, const TargetTraits& text);

  // Returns [patches, width] in the order of Patches, and sets the rotation of their queries and keys.
  virtual Rows embed_patches(Pass& pass, const Image& image, Rotation& rotation) const = 0;

  // `shared` has its plan and rotation set.
  virtual void run_layer(Pass& pass, int index, Attention shared, const Rows& x) const = 0;

  // Returns F32 [cells, the language model's width], and may overwrite `x`.
  virtual Rows merge_patches(Pass& pass, const Rows& x, int cells) const = 0;

  Dimensions dimensions_;
  VisionTraits traits_;

 private:
  double text_row_cost_;  // Layers times width squared, of the language model.
};

}  // namespace stretto
