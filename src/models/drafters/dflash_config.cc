#include "models/drafters/dflash_config.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/names.h"
#include "models/drafters/draft_parts.h"

namespace stretto {
namespace {

constexpr int kMaxRank = 4096;
constexpr int kMaxTaps = 8;
constexpr int kMaxCandidates = 256;

// Evenly spread from layer 1 to the third from last.
std::vector<int> default_layer_ids(int target_layers, int count) {
  if (count == 1) return {target_layers / 2};
  std::vector<int> ids(count);
  for (int j = 0; j < count; ++j)
    ids[j] = static_cast<int>(std::nearbyint(1 + j * (target_layers - 4.0) / (count - 1)));
  return ids;
}

int size_setting(const Config& config, std::string_view key, int fallback, int largest = 1 << 24) {
  const Config holder = holder_of(config, key);
  const int size = holder.size(key, fallback);
  if (size > largest) fail("{}: {} is {}, but at most {} is supported", holder.name(), key, size, largest);
  return size;
}

float scale_setting(const Config& config, std::string_view key, float fallback) {
  const double scale = find_setting<double>(config, key).value_or(fallback);
  if (!(scale > 1e-6 && scale < 1e6)) fail("{}: {} is {}, expected a positive factor", config.name(), key, scale);
  return static_cast<float>(scale);
}

// Unless the config says otherwise, sliding layers were trained causal within the block, and full layers were not.
// DFlash 2 is causal in neither.
bool is_causal(const Config& config, bool sliding, bool dflash2) {
  const std::optional<bool> non_causal = find_setting<bool>(config, "sliding_window_non_causal");
  if (sliding && non_causal == true) return false;
  for (const char* key : {"is_causal", "causal", "dflash_query_causal", "causal_head"}) {
    if (const auto causal = find_setting<bool>(config, key)) return *causal;
  }
  return sliding && !non_causal.value_or(dflash2);
}

KvRule kv_rule(const Config& config, bool sliding, bool dflash2) {
  KvRule rule{.causal = is_causal(config, sliding, dflash2)};
  if (sliding || find_setting<bool>(config, "use_swa") == true) {
    const char* key = find_setting<int>(config, "swa_window_size") ? "swa_window_size" : "sliding_window";
    rule.window = holder_of(config, key).size(key);
    rule.strict_window = rule.causal;
  }
  // A block sees window - 1 rows of context, and `draft_window_size` counts those.
  if (find_setting<int>(config, "draft_window_size").value_or(0) != 0) {
    const int window = size_setting(config, "draft_window_size", 0) + 1;
    rule.window = rule.window > 0 ? std::min(rule.window, window) : window;
  }
  return rule;
}

void read_layers(const Config& config, bool dflash2, DflashConfig& result) {
  const int layers = result.layer.layers;
  result.full = read_full_layers(holder_of(config, "layer_types"), layers, "sliding_attention", 1);
  if (std::ranges::count(result.full, false) > 0) result.sliding_rule = kv_rule(config, /*sliding=*/true, dflash2);
  result.full_rule = kv_rule(config, /*sliding=*/false, dflash2);
  result.rotates.assign(layers, true);
  for (const int index : find_setting<std::vector<int>>(config, "no_rope_layers").value_or(std::vector<int>())) {
    if (index < 0 || index >= layers) fail("{}: no_rope_layers names layer {} of {}", config.name(), index, layers);
    result.rotates[index] = false;
  }
  require_setting(config, "attention_sink_bias", false);
}

void read_dflash2_parts(const Config& config, DflashConfig& result) {
  result.conv_taps = size_setting(config, "conv_kernel_size", 2, kMaxTaps);
  result.conv_group_size = size_setting(config, "conv_group_size", 16);
  result.selector_rank = size_setting(config, "selector_rank", 256, kMaxRank);
  result.selector_top_k = size_setting(config, "selector_top_k", 16, kMaxCandidates);
  if (result.layer.hidden_size % result.conv_group_size != 0) {
    fail("{}: conv_group_size {} does not divide hidden_size {}", config.name(), result.conv_group_size,
         result.layer.hidden_size);
  }
}

// Trainers' defaults for these keys differ, so a head whose tensors are there counts as switched on.
void read_dspark_parts(const Config& config, const Weights& weights, DflashConfig& result) {
  if (weights.has_prefix(result.prefix + "markov_head.") || find_setting<int>(config, "markov_rank").value_or(0) != 0) {
    result.markov_rank = size_setting(config, "markov_rank", 256, kMaxRank);
    if (const auto type = find_setting<std::string>(config, "markov_head_type"); type && type != "vanilla") {
      fail("{}: markov_head_type '{}' is not supported; expected vanilla", config.name(), printable(*type));
    }
  }
  result.confidence_head = weights.has_prefix(result.prefix + "confidence_head.") ||
                           find_setting<bool>(config, "enable_confidence_head").value_or(false);
}

}  // namespace

DflashConfig DflashConfig::read(const Config& config, const Weights& weights, const TargetTraits& target) {
  const auto layout = config.get<std::string>("speculators_model_type", "");
  const bool speculators = !layout.empty();
  const Config layer = drafter_layer_config(config);
  DflashConfig result{.prefix = find_prefix(weights, {"model.", ""})};
  const bool qk_norm = weights.has(result.prefix + "layers.0.self_attn.q_norm.weight") ||
                       layer.get<std::string>("model_type", "qwen3") == "qwen3";
  result.layer = LlamaConfig::read(layer, {.attention = {.qk_norm = qk_norm}});

  const bool dflash2 = layout == "dflash2" || names_architecture(config, "DFlash2") ||
                       weights.has_prefix(result.prefix + "candidate_selector.") ||
                       find_setting<int>(config, "selector_rank").value_or(0) != 0 ||
                       find_setting<int>(config, "conv_kernel_size").value_or(0) != 0;
  if (dflash2) {
    read_dflash2_parts(config, result);
  } else {
    read_dspark_parts(config, weights, result);
  }
  read_layers(config, dflash2, result);

  check_fit(config, "num_target_layers", config.size("num_target_layers", target.layers), target.layers);
  result.target_layer_shift = speculators ? 0 : 1;
  result.target_layers = speculators ? config.get<std::vector<int>>("aux_hidden_state_layer_ids")
                                     : find_setting<std::vector<int>>(config, "target_layer_ids")
                                           .value_or(default_layer_ids(target.layers, result.layer.layers));

  // DeepSeek's DFlash drafters have DSpark's architecture name and slots, without its heads.
  const bool dspark = layout == "dspark" || names_architecture(config, "DSpark") || result.markov_rank > 0;
  result.predicts_next = find_setting<bool>(config, "sample_from_anchor").value_or(dspark) &&
                         !find_setting<bool>(config, "dspark_bonus_anchor").value_or(false);
  const int trained_size = size_setting(config, "block_size", 16) + (result.predicts_next ? 1 : 0);
  result.block_size = std::min(trained_size, size_setting(config, "runtime_block_size", trained_size));
  const Config mask_holder = holder_of(config, "mask_token_id");
  result.mask_token = mask_holder.get<int>("mask_token_id");
  check_token(mask_holder, "mask_token_id", result.mask_token, target.vocab_size);

  result.embedding_scale = scale_setting(config, "input_embedding_scale", speculators ? 1 : target.embedding_scale);
  result.value_scale = scale_setting(config, "attention_value_scale", 1);
  result.logit_scale = scale_setting(config, "output_multiplier", scale_setting(config, "logit_scale", 1));
  result.soft_cap = static_cast<float>(find_setting<double>(config, "final_logit_softcapping").value_or(0));
  return result;
}

}  // namespace stretto
