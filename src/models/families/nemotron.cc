#include "models/families/nemotron.h"

#include <cmath>
#include <utility>

#include "base/error.h"
#include "checkpoint/formats/weight_files.h"
#include "checkpoint/names.h"
#include "models/families/llama_stack.h"

namespace stretto {
namespace {

class Nemotron final : public LlamaStack {
 public:
  using LlamaStack::LlamaStack;

  // This LoRA applies only to the rows that draft, so it cannot be merged into the weights.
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
    for (int i = 0; i < spec_.config.layers; ++i) {
      const std::string module = strformat("base_model.model.encoder.layers.{}.self_attn.o_proj.lora_", i);
      layers_[i].draft_lora = {
          loader.matrix(module + "A", rank, spec_.config.shape.heads * spec_.config.shape.head_size),
          loader.matrix(module + "B", spec_.config.hidden_size, rank), scale};
    }
    weights->check_all_used();
    traits_.has_draft_lora = true;
  }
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

std::unique_ptr<Target> load_nemotron(Loader& loader, const Config& config, const std::filesystem::path& folder) {
  const auto paradigm = config.get<std::string>("dlm_paradigm", "bidirectional");
  if (paradigm != "bidirectional" && paradigm != "autoregressive") {
    fail("{}: dlm_paradigm '{}' is not supported; expected bidirectional or autoregressive", config.name(),
         printable(paradigm));
  }
  LlamaStackSpec spec = LlamaStackSpec::read(config, {.layers = 34,
                                                      .hidden_size = 4096,
                                                      .intermediate_size = 14336,
                                                      .shape = {.heads = 32, .kv_heads = 8, .head_size = 128},
                                                      .epsilon = 1e-5F,
                                                      .default_theta = 1e6});
  const bool from_mlx = loader.weights.has_prefix("language_model.");
  spec.prefix = from_mlx ? "language_model.model." : "encoder.";
  spec.head = from_mlx ? "language_model.diffusion_head" : "diffusion_head";
  spec.traits = {.family = nemotron_family(),
                 .vocab_size = 131072,
                 .max_context = 262144,
                 .mask_token = config.get<int>("mask_token_id", 100)};
  check_token(config, "mask_token_id", spec.traits.mask_token, config.size("vocab_size", spec.traits.vocab_size));

  auto model = std::make_unique<Nemotron>(loader, config, std::move(spec));
  const std::filesystem::path lora = folder / kNemotronLoraFolder;
  if (!folder.empty() && std::filesystem::exists(lora)) model->load_draft_lora(loader, lora);
  return model;
}

}  // namespace stretto
