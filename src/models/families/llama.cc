#include "models/families/llama.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/formats/weight_files.h"
#include "checkpoint/names.h"
#include "models/layers/llama_layer.h"

namespace stretto {
namespace {

struct Layout {
  std::string prefix = "model.";
  std::string head = "lm_head";
  LlamaConfig defaults;
  TargetTraits traits;
};

class Llama final : public Target {
 public:
  Llama(Loader& loader, const Config& config, const Layout& layout)
      : config_(LlamaConfig::read(config, layout.defaults)), kind_(config_.attention_kind(loader, config)) {
    traits_ = layout.traits;
    traits_.layers = config_.layers;
    traits_.hidden_size = config_.hidden_size;
    load_vocabulary(loader, config, layout.prefix, layout.head, config.get<bool>("tie_word_embeddings", false));

    const int sparse_step = config.size("decoder_sparse_step", 1);
    const auto dense_layers = config.get<std::vector<int>>("mlp_only_layers", {});
    for (int i = 0; i < config_.layers; ++i) {
      const bool sparse = config_.experts > 0 && (i + 1) % sparse_step == 0 && std::ranges::count(dense_layers, i) == 0;
      layers_.emplace_back(loader, strformat("{}layers.{}.", layout.prefix, i), config_,
                           kind_.add_layer(loader.backend, cache_layout_), sparse);
    }
    norm_ = loader.norm(layout.prefix + "norm", config_.hidden_size);
    loader.weights.skip([](std::string_view tensor) {
      return tensor.ends_with("rotary_emb.inv_freq") || tensor.ends_with(".k_scale") || tensor.ends_with(".v_scale");
    });
  }

  void load_draft_lora(Loader& base, const std::filesystem::path& folder) {
    const Config adapter = Config::load(folder / "adapter_config.json");
    if (adapter.get<std::vector<std::string>>("target_modules") != std::vector<std::string>{"o_proj"}) {
      fail("{}: only a draft LoRA on o_proj is supported", adapter.name());
    }
    const int rank = adapter.size("r");
    const double divisor = adapter.get<bool>("use_rslora", false) ? std::sqrt(rank) : rank;
    const auto scale = static_cast<float>(adapter.get<double>("lora_alpha") / divisor);
    const std::unique_ptr<Weights> weights = open_weights(folder / "adapter_model.safetensors", Config());
    Loader loader = base.reading(*weights);
    for (int i = 0; i < config_.layers; ++i) {
      const std::string module = strformat("base_model.model.encoder.layers.{}.self_attn.o_proj.lora_", i);
      layers_[i].draft_lora = {loader.matrix(module + "A", rank, config_.shape.heads * config_.shape.head_size),
                               loader.matrix(module + "B", config_.hidden_size, rank), scale};
    }
    weights->check_all_used();
    traits_.has_draft_lora = true;
  }

  void forward(Pass& pass) override {
    const Attention attention = kind_.prepare(pass, pass.all());
    const auto features = pass.outputs(&Row::features);
    const Rows x = embed(pass, pass.all(), *embedding_);
    write_features(pass, features, 0, x);
    for (int i = 0; i < config_.layers; ++i) {
      layers_[i].forward(pass, attention, x);
      write_features(pass, features, i + 1, x);
    }
    finish_pass(pass, x, norm_, config_.epsilon, {.head = &head()});
  }

 private:
  LlamaConfig config_;
  AttentionKind kind_;
  std::vector<LlamaLayer> layers_;
  DeviceFloats norm_;
};

void read_nemotron_options(CheckpointOptions& checkpoint) {
  checkpoint.copy(checkpoint.config, "default_generation_mode", "generation_mode");
  for (const std::string option : {"sampler", "steps", "threshold", "min_threshold", "sampling_scaling_factor"}) {
    checkpoint.copy(checkpoint.config, "default_diffusion_" + option, option);
  }
}

Family nemotron_family() {
  constexpr Token kEndOfTurn = 11;  // <|im_end|>
  return {.methods = {"autoregressive", "masked_diffusion"},
          .drafts_itself = true,
          .stop_tokens = {kEndOfTurn},
          .read_options = read_nemotron_options};
}

}  // namespace

std::unique_ptr<Target> load_llama(Loader& loader, const Config& config) {
  return std::make_unique<Llama>(loader, config, Layout{});
}

std::unique_ptr<Target> load_qwen3(Loader& loader, const Config& config) {
  if (config.get<bool>("use_sliding_window", false)) fail("{}: use_sliding_window is not supported", config.name());
  Layout layout{.defaults = {.attention = {.qk_norm = true}, .renormalize = false}, .traits = {.max_context = 32768}};
  if (config.get<std::string>("model_type") == "qwen3") layout.defaults.shape.head_size = 128;
  return std::make_unique<Llama>(loader, config, layout);
}

std::unique_ptr<Target> load_nemotron(Loader& loader, const Config& config, const std::filesystem::path& folder) {
  const auto paradigm = config.get<std::string>("dlm_paradigm", "bidirectional");
  if (paradigm != "bidirectional" && paradigm != "autoregressive") {
    fail("{}: dlm_paradigm '{}' is not supported; expected bidirectional or autoregressive", config.name(),
         printable(paradigm));
  }
  const bool from_mlx = loader.weights.has_prefix("language_model.");
  const Layout layout{.prefix = from_mlx ? "language_model.model." : "encoder.",
                      .head = from_mlx ? "language_model.diffusion_head" : "diffusion_head",
                      .defaults = {.layers = 34,
                                   .hidden_size = 4096,
                                   .intermediate_size = 14336,
                                   .shape = {.heads = 32, .kv_heads = 8, .head_size = 128},
                                   .epsilon = 1e-5F,
                                   .default_theta = 1e6},
                      .traits = {.family = nemotron_family(),
                                 .vocab_size = 131072,
                                 .max_context = 262144,
                                 .mask_token = config.get<int>("mask_token_id", 100)}};
  check_token(config, "mask_token_id", layout.traits.mask_token, config.size("vocab_size", layout.traits.vocab_size));

  auto model = std::make_unique<Llama>(loader, config, layout);
  const std::filesystem::path lora = folder / "linear_spec_lora";
  if (!folder.empty() && std::filesystem::exists(lora)) model->load_draft_lora(loader, lora);
  return model;
}

}  // namespace stretto
