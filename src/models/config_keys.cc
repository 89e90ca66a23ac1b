#include "models/config_keys.h"

#include "base/error.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

constexpr int kMaxHeadSize = 512;

}  // namespace

Config text_config(const Config& config) { return config.has("text_config") ? config.child("text_config") : config; }

Activation read_activation(const Config& config, Activation fallback) {
  const auto name = config.get<std::string>("hidden_activation", config.get<std::string>("hidden_act", ""));
  if (name.empty()) return fallback;
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  fail("{}: activation '{}' is not supported; expected silu or gelu_pytorch_tanh", config.name(), printable(name));
}

AttentionShape checked_attention_shape(const Config& config, int heads, int kv_heads, int head_size) {
  if (heads % kv_heads != 0) {
    fail("{}: {} attention heads cannot be shared among {} key-value heads", config.name(), heads, kv_heads);
  }
  if (head_size < 8 || head_size % 8 != 0 || head_size > kMaxHeadSize) {
    fail("{}: head size {} is not supported; expected a multiple of 8 up to {}", config.name(), head_size,
         kMaxHeadSize);
  }
  return {heads, kv_heads, head_size};
}

int checked_experts_per_token(const Config& config, std::string_view key, int experts) {
  const int chosen = config.size(key);
  if (chosen > experts) fail("{}: {} is {}, but there are only {} experts", config.name(), key, chosen, experts);
  return chosen;
}

void check_token(const Config& config, std::string_view key, Token token, int vocab_size) {
  if (token < 0 || token >= vocab_size) {
    fail("{}: {} is {}, outside the vocabulary of {}", config.name(), key, token, vocab_size);
  }
}

std::vector<bool> read_full_layers(const Config& config, int layers, std::string_view other, int period) {
  std::vector<bool> full;
  const auto types = config.find<std::vector<std::string>>("layer_types");
  if (!types) {
    for (int i = 1; i <= layers; ++i) full.push_back(i % period == 0);
    return full;
  }
  if (std::ssize(*types) != layers) {
    fail("{}: layer_types has {} entries for {} layers", config.name(), types->size(), layers);
  }
  for (const std::string& type : *types) {
    if (type != "full_attention" && type != other) {
      fail("{}: layer type '{}' is not supported; expected full_attention or {}", config.name(), printable(type),
           other);
    }
    full.push_back(type != other);
  }
  return full;
}

void check_fit(const Config& drafter, std::string_view what, int found, int expected) {
  if (found != expected) {
    fail("the drafter does not fit the model: its {} is {}, the model's is {} ({})", what, found, expected,
         drafter.name());
  }
}

}  // namespace stretto
