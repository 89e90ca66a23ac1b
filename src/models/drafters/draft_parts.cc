#include "models/drafters/draft_parts.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace stretto {

Config drafter_layer_config(const Config& config) {
  return config.has("transformer_layer_config") ? config.child("transformer_layer_config") : config;
}

Config holder_of(const Config& config, std::string_view key) {
  for (const Config& nested :
       {config.child("dflash_config"), config.child("eagle_config"), drafter_layer_config(config)}) {
    if (nested.has(key)) return nested;
  }
  return config;
}

void require_setting(const Config& config, std::string_view key, bool supported) {
  if (find_setting<bool>(config, key).value_or(supported) == supported) return;
  fail("{}: a drafter with {} set to {} is not supported", holder_of(config, key).name(), key, !supported);
}

bool names_architecture(const Config& config, std::string_view part) {
  const auto names = config.get<std::vector<std::string>>("architectures", {});
  return std::ranges::any_of(names, [part](const std::string& name) { return name.find(part) != std::string::npos; });
}

AttentionKind drafter_attention_kind(Loader& loader, const Config& config, const LlamaConfig& layer,
                                     const KvRule& rule) {
  const Config keys = drafter_layer_config(config);
  const int head_size = layer.shape.head_size;
  RopeSettings rope = read_rope(keys, rope_parameters(keys), head_size, layer.default_theta);
  const bool neox_style = find_setting<bool>(config, "rope_is_neox_style")
                              .value_or(find_setting<bool>(config, "is_neox_style").value_or(true));
  if (!neox_style) rope.span = 2;  // Pair j is then the dimensions 2j and 2j + 1.
  return {layer.shape, rule, Rope(loader, std::move(rope)), 1 / std::sqrt(static_cast<float>(head_size)),
          layer.epsilon};
}

int tap_layers(Target& target, const Config& config, std::vector<int> ids, int shift) {
  const TargetTraits& traits = target.traits();
  if (ids.empty() || std::ssize(ids) > traits.layers + 3) {
    fail("the drafter does not fit the model: it reads {} of its {} layers ({})", ids.size(), traits.layers,
         config.name());
  }
  for (int& id : ids) {
    if (id < -shift || id > traits.layers - shift) {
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
