#include "models/families/llama.h"

#include <functional>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

// The layers that `layer_types` names slide; without that key, those for which `slides_by_default` holds. A null
// `sliding_window` turns sliding off.
void read_windows(const Config& config, int default_window, const std::function<bool(int layer)>& slides_by_default,
                  LlamaStackSpec& spec) {
  spec.window = config.is_null("sliding_window") ? 0 : config.size("sliding_window", default_window);
  if (spec.window == 0) return;
  const std::vector<bool> full = read_full_layers(config, spec.config.layers, "sliding_attention", 1);
  for (int i = 0; i < spec.config.layers; ++i) {
    spec.layers[i].sliding = config.has("layer_types") ? !full[i] : slides_by_default(i);
  }
}

LlamaStackSpec read_qwen_spec(const Config& config, const LlamaConfig& defaults) {
  LlamaStackSpec spec = LlamaStackSpec::read(config, defaults);
  spec.traits.max_context = 32768;
  if (config.get<bool>("use_sliding_window", false)) {
    // With experts, every layer slides, whatever `max_window_layers` says.
    const int first = spec.config.experts > 0 ? 0 : config.get<int>("max_window_layers", 28);
    const auto slides = [first](int layer) { return layer >= first; };
    read_windows(config, 4096, slides, spec);
  }
  return spec;
}

}  // namespace

std::unique_ptr<Target> load_llama(Loader& loader, const Config& config) {
  return std::make_unique<LlamaStack>(loader, config, LlamaStackSpec::read(config, {}));
}

std::unique_ptr<Target> load_qwen2(Loader& loader, const Config& config) {
  LlamaStackSpec spec = read_qwen_spec(config, {});
  spec.config.attention.bias = true;  // On q, k and v, with no key for it.
  return std::make_unique<LlamaStack>(loader, config, std::move(spec));
}

LlamaStackSpec read_qwen3_spec(const Config& config) {
  const bool has_experts = config.get<std::string>("model_type").ends_with("_moe");
  return read_qwen_spec(
      config, {.shape = {.head_size = has_experts ? 0 : 128}, .attention = {.qk_norm = true}, .renormalize = false});
}

std::unique_ptr<Target> load_qwen3(Loader& loader, const Config& config) {
  return std::make_unique<LlamaStack>(loader, config, read_qwen3_spec(config));
}

std::unique_ptr<Target> load_smollm3(Loader& loader, const Config& config) {
  LlamaStackSpec spec =
      LlamaStackSpec::read(config, {.shape = {.kv_heads = 4}, .default_theta = 2e6}, /*tied_by_default=*/true);
  spec.traits.max_context = 32768;

  // Despite its name, `no_rope_layers` holds 1 for each layer that has RoPE.
  const auto listed = config.find<std::vector<int>>("no_rope_layers");
  if (listed && std::ssize(*listed) < spec.config.layers) {
    fail("{}: no_rope_layers has {} entries for {} layers", config.name(), listed->size(), spec.config.layers);
  }
  const int interval = listed ? 0 : config.size("no_rope_layer_interval", 4);
  for (int i = 0; i < spec.config.layers; ++i) {
    spec.layers[i].rotary = listed ? (*listed)[i] != 0 : (i + 1) % interval != 0;
  }
  if (config.get<bool>("use_sliding_window", false)) {
    const auto slides = [&spec](int layer) { return !spec.layers[layer].rotary; };
    read_windows(config, 0, slides, spec);
  }
  return std::make_unique<LlamaStack>(loader, config, std::move(spec));
}

std::unique_ptr<Target> load_mistral(Loader& loader, const Config& config) {
  const Config text = text_config(config);
  const auto type = text.get<std::string>("model_type", "mistral");
  const bool ministral3 = type == "ministral3";
  if (!ministral3 && type != "mistral" && type != "ministral") {
    fail("{}: model_type '{}' is not supported; expected mistral, ministral or ministral3", text.name(),
         printable(type));
  }
  if (ministral3 && rope_parameters(text).json().empty()) fail("{} has no rope_parameters", text.name());

  LlamaStackSpec spec = LlamaStackSpec::read(
      text, {.shape = {.kv_heads = 8, .head_size = ministral3 ? 128 : 0}, .epsilon = ministral3 ? 1e-5F : 1e-6F});
  spec.traits.max_context = ministral3 ? 262144 : 131072;
  const auto slides = [](int /*layer*/) { return true; };
  read_windows(text, ministral3 ? 0 : 4096, slides, spec);

  if (config.has("text_config")) {
    spec.prefix = find_prefix(loader.weights, {"model.language_model.", "language_model.model."});
    if (spec.prefix.starts_with("language_model.")) spec.head = "language_model.lm_head";
    // transformers ties the head by default here, and yet uses one that is stored.
    const bool lacks_head = loader.weights.has_prefix(spec.prefix) && !loader.weights.has_prefix(spec.head + ".");
    spec.tied = spec.tied || (lacks_head && config.get<bool>("tie_word_embeddings", true));
    loader.weights.skip([](std::string_view tensor) {
      if (tensor.starts_with("model.")) tensor.remove_prefix(std::string_view("model.").size());
      return tensor.starts_with("vision_tower.") || tensor.starts_with("multi_modal_projector.");
    });
  }
  return std::make_unique<LlamaStack>(loader, text, std::move(spec));
}

}  // namespace stretto
