#include "models/config_limits.h"

#include <string_view>

#include "base/error.h"

namespace stretto {
namespace {

struct Limit {
  std::string_view key;
  int largest;
};

constexpr Limit kSizeLimits[] = {
    {"num_hidden_layers", 512},
    {"vocab_size", 1 << 21},
    {"draft_vocab_size", 1 << 21},
    {"hidden_size", 1 << 15},
    {"hidden_size_per_layer_input", 1 << 11},
    {"intermediate_size", 1 << 18},
    {"shared_expert_intermediate_size", 1 << 18},
    {"num_attention_heads", 1024},
    {"linear_num_key_heads", 1024},
    {"linear_num_value_heads", 1024},
    {"linear_conv_kernel_dim", 8},
    {"num_experts", 1024},
    {"num_local_experts", 1024},
    {"moe_intermediate_size", 1 << 13},
    {"expert_intermediate_size", 1 << 13},
    {"canvas_length", 4096},
    {"patch_size", 64},
    {"pooling_kernel_size", 8},
    {"position_embedding_size", 1 << 17},
    {"depth", 512},
    {"num_heads", 1024},
    {"spatial_merge_size", 8},
    {"temporal_patch_size", 4},
    {"num_position_embeddings", 1 << 17},
    {"mm_embed_dim", 1 << 15},
    {"mm_posemb_size", 1 << 17},
};
constexpr double kLargestSoftCap = 1e6;

void check_own_keys(const Config& config) {
  for (const auto& [key, largest] : kSizeLimits) {
    if (const int size = config.get<int>(key, 0); size > largest) {
      fail("{}: {} is {}, but at most {} is supported", config.name(), key, size, largest);
    }
  }
  if (const auto epsilon = config.find<double>("rms_norm_eps"); epsilon && !(*epsilon >= 1e-30 && *epsilon <= 1)) {
    fail("{}: rms_norm_eps is {}, but must be a small positive number", config.name(), *epsilon);
  }
  if (const double cap = config.get<double>("final_logit_softcapping", 0); cap < 0 || cap > kLargestSoftCap) {
    fail("{}: final_logit_softcapping is {}, but must be from 0 to {}", config.name(), cap, kLargestSoftCap);
  }
}

}  // namespace

void check_limits(const Config& config) {
  check_own_keys(config);
  for (const char* nested : {"text_config", "vision_config", "transformer_layer_config", "dflash_config"}) {
    check_own_keys(config.child(nested));
  }
}

}  // namespace stretto
