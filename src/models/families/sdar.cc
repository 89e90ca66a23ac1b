#include "models/families/sdar.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/json.h"
#include "models/families/llama.h"

namespace stretto {
namespace {

constexpr int kBlockLength = 4;
constexpr Token kSdarMask = 151669;  // <|MASK|>

void read_sdar_options(CheckpointOptions& checkpoint) {
  checkpoint.options["threshold"] = 0.85;
  checkpoint.options["block_length"] = checkpoint.config.size("block_size", kBlockLength);
  for (const std::string option : {"block_length", "steps", "threshold"}) {
    checkpoint.copy(checkpoint.config, "default_diffusion_" + option, option);
  }
  checkpoint.unset("repetition_penalty");  // A denoiser has no penalties.
}

// The published configs name no mask token, but the tokenizer's may.
Token read_mask_token(const Config& config, const std::filesystem::path& folder) {
  if (const auto id = config.find<int>("mask_token_id")) return *id;
  const auto load = [&](const char* file) {
    return !folder.empty() && std::filesystem::exists(folder / file) ? Config::load(folder / file) : Config();
  };
  Json name = load("tokenizer_config.json").json().value("mask_token", Json());
  if (name.is_object()) name = name.value("content", Json());
  if (name.is_null()) return kSdarMask;
  for (const Json& added : load("tokenizer.json").json().value("added_tokens", Json())) {
    if (added.is_object() && added.value("content", Json()) == name && added.value("id", Json()).is_number_integer()) {
      return added.at("id").get<Token>();
    }
  }
  return kSdarMask;
}

}  // namespace

std::unique_ptr<Target> load_sdar(Loader& loader, const Config& config, const std::filesystem::path& folder) {
  LlamaStackSpec spec = read_qwen3_spec(config);
  spec.traits.family = {.methods = {"block_diffusion"},
                        .prompt_block = std::max(2, config.size("block_size", kBlockLength)),
                        .read_options = read_sdar_options};
  spec.traits.mask_token = read_mask_token(config, folder);
  check_token(config, "mask_token_id", spec.traits.mask_token, config.size("vocab_size"));
  return std::make_unique<LlamaStack>(loader, config, std::move(spec));
}

}  // namespace stretto
