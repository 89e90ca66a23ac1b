#include "engine/request/checkpoint_defaults.h"

namespace stretto {
namespace {

std::vector<Token> read_stop_tokens(const Family& family, const CheckpointConfigs& configs) {
  if (const auto ids = configs.generation.find<std::vector<int>>("eos_token_id")) return *ids;
  // Without a generation config, the model's may name only the end of a document, and the tokenizer's that of a turn.
  std::vector<int> ids =
      configs.model.get("eos_token_id", configs.model.child("text_config").get("eos_token_id", family.stop_tokens));
  if (configs.tokenizer_eos != kNoToken) ids.push_back(configs.tokenizer_eos);
  return ids;
}

}  // namespace

CheckpointDefaults read_checkpoint_defaults(const Family& family, const CheckpointConfigs& configs) {
  Json options = Json::object();
  CheckpointOptions checkpoint{configs.model, configs.generation, options};
  const std::optional<bool> samples = configs.generation.find<bool>("do_sample");
  if (samples == true) options["temperature"] = 1;
  for (const char* key : {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}) {
    checkpoint.copy(configs.generation, key, key);
  }
  if (samples == false) options["temperature"] = 0;
  if (family.read_options != nullptr) family.read_options(checkpoint);
  return {std::move(options), read_stop_tokens(family, configs), checkpoint.max_tokens,
          configs.processor.child("image_processor").size("max_soft_tokens", 0)};
}

}  // namespace stretto
