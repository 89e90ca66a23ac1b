// A decoder that is an embedding, a stack of LlamaLayer, a norm and a head. A family of this shape only describes
// itself in a LlamaStackSpec.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "models/layers/llama_layer.h"
#include "models/target.h"

namespace stretto {

struct LlamaStackSpec {
  struct Layer {
    bool sparse = false;   // Its MLP is a mixture of experts.
    bool sliding = false;  // It attends to the last `window` tokens only.
    bool rotary = true;
  };

  // Reads the keys that these families share. `defaults` is as for LlamaConfig::read.
  static LlamaStackSpec read(const Config& config, const LlamaConfig& defaults, bool tied_by_default = false);

  LlamaConfig config;
  std::vector<Layer> layers;
  int window = 0;
  bool tied = false;

  std::string prefix = "model.";  // Of the embedding, the layers and the final norm.
  std::string embedding = "embed_tokens";
  std::string head = "lm_head";
  TargetTraits traits;  // Its vocabulary size and context length are defaults, which the config overrides.
};

class LlamaStack : public Target {
 public:
  LlamaStack(Loader& loader, const Config& config, LlamaStackSpec spec);

  void forward(Pass& pass) override;

 protected:
  LlamaStackSpec spec_;
  std::vector<LlamaLayer> layers_;

 private:
  std::array<std::optional<AttentionKind>, 2> kinds_;  // Full, sliding.
  DeviceFloats norm_;
};

}  // namespace stretto
