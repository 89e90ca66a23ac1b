#include "models/registry.h"

#include <algorithm>
#include <string>
#include <vector>

#include "base/error.h"
#include "checkpoint/names.h"
#include "models/config_limits.h"
#include "models/drafters/registry.h"
#include "models/families/gemma.h"
#include "models/families/llada2.h"
#include "models/families/llama.h"
#include "models/families/nemotron.h"
#include "models/families/qwen3_5.h"
#include "models/families/sdar.h"

namespace stretto {
namespace {

struct ModelType {
  std::string_view name;  // `model_type` in config.json.
  std::unique_ptr<Target> (*load)(Loader& loader, const Config& config, const std::filesystem::path& folder);
};

// Adapts the loader of a family that needs no files beyond its config and weights.
template <auto load>
std::unique_ptr<Target> from_weights(Loader& loader, const Config& config, const std::filesystem::path& /*folder*/) {
  return load(loader, config);
}

constexpr ModelType kModelTypes[] = {
    {"diffusion_gemma", from_weights<load_diffusion_gemma>},
    {"gemma4", from_weights<load_gemma4>},
    {"gemma4_text", from_weights<load_gemma4>},
    {"gemma4_unified", from_weights<load_gemma4>},
    {"gemma4_unified_text", from_weights<load_gemma4>},
    {"llada2_moe", from_weights<load_llada2>},
    {"llama", from_weights<load_llama>},
    {"ministral", from_weights<load_mistral>},
    {"ministral3", from_weights<load_mistral>},
    {"mistral", from_weights<load_mistral>},
    {"mistral3", from_weights<load_mistral>},
    {"nemotron_labs_diffusion", load_nemotron},
    {"qwen2", from_weights<load_qwen2>},
    {"qwen3", from_weights<load_qwen3>},
    {"qwen3_5", load_qwen3_5},
    {"qwen3_5_moe", load_qwen3_5},
    {"qwen3_5_moe_text", load_qwen3_5},
    {"qwen3_5_text", load_qwen3_5},
    {"qwen3_moe", from_weights<load_qwen3>},
    {"sdar", load_sdar},
    {"sdar_moe", load_sdar},
    {"smollm3", from_weights<load_smollm3>},
};

}  // namespace

std::unique_ptr<Target> load_target(Loader& loader, const Config& config, const std::filesystem::path& folder) {
  if (is_drafter(config)) {
    reject("this checkpoint is a drafter: give it as the draft model, beside the model it was made for");
  }
  const auto name = config.get<std::string>("model_type");
  const auto* type = std::ranges::find(kModelTypes, name, &ModelType::name);
  if (type == std::end(kModelTypes)) {
    std::vector<std::string> names;
    for (const ModelType& known : kModelTypes) {
      if (!known.name.ends_with("_text")) names.emplace_back(known.name);
    }
    fail("{}: model_type '{}' is not supported; expected one of {}", config.name(), printable(name), join(names, ", "));
  }
  check_limits(config);
  return type->load(loader, config, folder);
}

std::vector<std::string> adapter_folders() { return {kNemotronLoraFolder}; }

}  // namespace stretto
