#include "models/drafters/draft_parts.h"

#include <algorithm>

#include "base/error.h"

namespace stretto {

Config drafter_layer_config(const Config& config) {
  return config.has("transformer_layer_config") ? config.child("transformer_layer_config") : config;
}

int tap_layers(Target& target, const Config& config, std::vector<int> ids, int shift) {
  const TargetTraits& traits = target.traits();
  if (ids.empty() || std::ssize(ids) > traits.layers + 3) {
    fail("the drafter does not fit the model: it reads {} of its {} layers ({})", ids.size(), traits.layers,
         config.name());
  }
  for (int& id : ids) {
    if (id < 0 || id > traits.layers - shift) {
      fail("the drafter does not fit the model: it reads layer {}, and the model has {} layers ({})", id, traits.layers,
           config.name());
    }
    id += shift;
  }
  std::ranges::sort(ids);
  const int width = static_cast<int>(ids.size()) * traits.hidden_size;
  target.tap(std::move(ids));
  return width;
}

DraftVocabulary::DraftVocabulary(Loader& loader, const std::string& prefix, const Config& config, int hidden_size,
                                 const Target& target, bool own_head)
    : target_(target) {
  const Config layer = drafter_layer_config(config);
  const int vocab_size = target.traits().vocab_size;
  check_fit(layer, "vocab_size", layer.size("vocab_size", vocab_size), vocab_size);
  if (loader.weights.has(prefix + "embed_tokens.weight")) {
    embedding_ = loader.matrix(prefix + "embed_tokens", vocab_size, hidden_size);
  }
  if (!embedding_ || !own_head) check_fit(layer, "hidden_size", hidden_size, target.traits().hidden_size);

  const int head_size = config.size("draft_vocab_size", vocab_size);
  if (own_head) head_ = loader.matrix("lm_head", head_size, hidden_size);
  if (own_head && head_size != vocab_size) {
    std::vector<Token> ids;
    for (const int64_t offset : loader.weights.integers("d2t", head_size)) {
      const int64_t row = std::ssize(ids);
      if (offset < -row || offset >= vocab_size - row)
        fail("d2t maps row {} outside the vocabulary of {}", row, vocab_size);
      ids.push_back(static_cast<Token>(row + offset));
    }
    token_memory_ = loader.tokens(ids);
    token_ids_ = {reinterpret_cast<const Token*>(token_memory_.get()), head_size};
  }
  // Used only in training, or a map that changes nothing.
  loader.weights.skip([](std::string_view tensor) {
    return tensor == "t2d" || tensor == "d2t" || tensor.starts_with("verifier") || tensor.ends_with(".inv_freq");
  });
}

}  // namespace stretto
