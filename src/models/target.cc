#include "models/target.h"

#include "checkpoint/config.h"
#include "runtime/loader.h"
#include "runtime/pass.h"

namespace stretto {

void Target::load_vocabulary(Loader& loader, const Config& config, const std::string& prefix, const std::string& head,
                             bool tied) {
  traits_.vocab_size =
      traits_.vocab_size > 0 ? config.size("vocab_size", traits_.vocab_size) : config.size("vocab_size");
  traits_.max_context = config.size("max_position_embeddings", traits_.max_context);
  embedding_ = loader.matrix(prefix + "embed_tokens", traits_.vocab_size, traits_.hidden_size);
  if (tied) {
    loader.weights.skip([&](std::string_view tensor) { return tensor.starts_with(head + "."); });
  } else {
    head_ = loader.matrix(head, traits_.vocab_size, traits_.hidden_size);
  }
}

void Target::write_features(Pass& pass, DeviceSpan<float* const> features, int layer, const Rows& x) const {
  if (features.size == 0) return;
  for (int i = 0; i < std::ssize(taps_); ++i) {
    if (taps_[i] == layer) pass.backend.scatter(x, features, i * x.width);
  }
}

}  // namespace stretto
