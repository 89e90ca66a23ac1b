#include "models/families/llama_stack.h"

#include <algorithm>
#include <utility>

#include "base/format.h"

namespace stretto {

LlamaStackSpec LlamaStackSpec::read(const Config& config, const LlamaConfig& defaults, bool tied_by_default) {
  LlamaStackSpec spec{.config = LlamaConfig::read(config, defaults),
                      .tied = config.get<bool>("tie_word_embeddings", tied_by_default)};
  const int sparse_step = config.size("decoder_sparse_step", 1);
  const auto dense_layers = config.get<std::vector<int>>("mlp_only_layers", {});
  for (int i = 0; i < spec.config.layers; ++i) {
    spec.layers.push_back(
        {.sparse = spec.config.experts > 0 && (i + 1) % sparse_step == 0 && std::ranges::count(dense_layers, i) == 0});
  }
  return spec;
}

LlamaStack::LlamaStack(Loader& loader, const Config& config, LlamaStackSpec spec) : spec_(std::move(spec)) {
  traits_ = spec_.traits;
  traits_.layers = spec_.config.layers;
  traits_.hidden_size = spec_.config.hidden_size;
  load_vocabulary(loader, config, spec_.prefix, spec_.head, spec_.tied, spec_.embedding);

  for (int i = 0; i < traits_.layers; ++i) {
    LlamaStackSpec::Layer& layer = spec_.layers[i];
    if (spec_.window >= traits_.max_context) layer.sliding = false;  // The window would never hide a token.
    std::optional<AttentionKind>& kind = kinds_[layer.sliding];
    if (!kind) {
      kind = spec_.config.attention_kind(loader, config,
                                         {.group = static_cast<int>(cache_layout_.groups.size()),
                                          .window = layer.sliding ? spec_.window : 0,
                                          .strict_window = true});
    }
    layers_.emplace_back(loader, strformat("{}layers.{}.", spec_.prefix, i), spec_.config,
                         kind->add_layer(loader.backend, cache_layout_), layer.sparse);
  }
  norm_ = loader.norm(spec_.prefix + "norm", traits_.hidden_size);
  loader.weights.skip([](std::string_view tensor) { return tensor.ends_with("rotary_emb.inv_freq"); });
}

void LlamaStack::forward(Pass& pass) {
  std::array<Attention, 2> attention = prepare_attention(pass, kinds_);
  const auto attention_of = [&](int layer) {
    Attention shared = attention[spec_.layers[layer].sliding];
    if (!spec_.layers[layer].rotary) shared.rotation = {};
    return shared;
  };
  const auto features = pass.outputs(&Row::features);
  Rows x = embed(pass, pass.all(), *embedding_);
  write_features(pass, features, 0, x);
  for (int i = 0; i < traits_.layers; ++i) {
    if (i + 1 == traits_.layers && drops_rows_at(pass, i)) {
      layers_[i].store_kv(pass, attention_of(i), x);
      pass.drop_rows({&x});
      if (pass.size() == 0) return;
      attention = prepare_attention(pass, kinds_);
    }
    layers_[i].forward(pass, attention_of(i), x);
    write_features(pass, features, i + 1, x);
  }
  finish_pass(pass, x, norm_, spec_.config.epsilon, {.head = &head()});
}

}  // namespace stretto
