// A model that requests run on, as the layers above see it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "base/token.h"
#include "models/family.h"
#include "runtime/model.h"

namespace stretto {

class Config;
class Loader;
class VisionTower;

struct TargetTraits {
  Family family;
  int layers = 0;
  int hidden_size = 0;
  int vocab_size = 0;
  int max_context = 2048;
  float embedding_scale = 1;
  Token mask_token = kNoToken;  // For the methods that fill masks.
  bool has_draft_lora = false;
  int canvas_length = 0;  // For the methods that denoise a canvas.

  // For block diffusion. A row that writes one of these tokens is removed, or gets a new mask before it.
  Token delete_token = kNoToken;
  Token split_token = kNoToken;
  bool routes_by_block = false;  // The rows of a block choose their experts together, so its length is fixed.
};

// Where a layer's keys and values lie in its model's cache.
struct KvSource {
  int group = 0;
  size_t layer_offset = 0;
  int kv_heads = 0;
  int head_size = 0;
  int window = 0;
};

// A model that requests run on, as opposed to a drafter.
class Target : public Model {
 public:
  const TargetTraits& traits() const { return traits_; }

  // Drafters borrow these.
  const Matrix& embedding() const { return *embedding_; }
  const Matrix& head() const { return head_ ? *head_ : *embedding_; }

  // Row::features becomes the residual stream as it enters each of these layers; `layers` stands for its last value.
  void tap(std::vector<int> layers) { taps_ = std::move(layers); }

  // The last sliding or full layer that has keys of its own, in a model whose keys a drafter can read.
  virtual std::optional<KvSource> last_kv(bool /*sliding*/) const { return std::nullopt; }

  // Null for a model that takes no images.
  virtual const VisionTower* vision() const { return nullptr; }

 protected:
  // Reads the vocabulary size and context length, over any defaults in the traits, and loads `<prefix><embedding>`
  // and `head`. A `tied` head is loaded only if the files hold one that differs from the embedding, as after training.
  void load_vocabulary(Loader& loader, const Config& config, const std::string& prefix, const std::string& head,
                       bool tied, const std::string& embedding = "embed_tokens");

  // Writes `x` to the rows' features if `layer` is tapped. `features` is the pass's outputs(&Row::features).
  void write_features(Pass& pass, DeviceSpan<float* const> features, int layer, const Rows& x) const;

  // Whether to call Pass::drop_rows once `layer`, the last that has keys and values of its own, has stored them.
  bool drops_rows_at(const Pass& pass, int layer) const;

  TargetTraits traits_;
  std::unique_ptr<Matrix> embedding_;
  std::unique_ptr<Matrix> head_;  // Null if tied to the embedding.

 private:
  std::vector<int> taps_;
};

}  // namespace stretto
