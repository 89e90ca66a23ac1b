#include "models/drafters/registry.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/names.h"
#include "models/config_limits.h"
#include "models/drafters/drafters.h"
#include "models/families/qwen3_5.h"

namespace stretto {
namespace {

bool is_assistant(const std::string& type) { return type == "gemma4_assistant" || type == "gemma4_unified_assistant"; }

bool names_architecture(const Config& config, std::string_view part) {
  const auto names = config.get<std::vector<std::string>>("architectures", {});
  return std::ranges::any_of(names, [part](const std::string& name) { return name.find(part) != std::string::npos; });
}

// Both extend DFlash and keep its config, so they would pass for it.
void refuse_dflash_variants(const Weights& weights, const Config& config, const std::string& layout) {
  const Config dflash = config.child("dflash_config");
  if (layout == "dspark" || names_architecture(config, "DSpark") || weights.has_prefix("markov_head.") ||
      config.get<int>("markov_rank", 0) > 0 || dflash.get<int>("markov_rank", 0) > 0) {
    fail("the drafter is a DSpark model, which is not supported; expected DFlash, EAGLE-3 or MTP");
  }
  if (layout == "dflash2" || names_architecture(config, "DFlash2") || weights.has_prefix("candidate_selector.") ||
      dflash.get<int>("conv_kernel_size", 0) > 0 || dflash.get<int>("selector_rank", 0) > 0) {
    fail("the drafter is a DFlash 2 model, which is not supported; expected DFlash, EAGLE-3 or MTP");
  }
}

}  // namespace

bool is_drafter(const Config& config) {
  const auto type = config.get<std::string>("model_type", "");
  return config.has("speculators_model_type") || config.has("dflash_config") || config.has("draft_vocab_size") ||
         is_assistant(type) || type == "qwen3_5_mtp";
}

std::unique_ptr<DraftModel> load_own_drafter(Loader& loader, const Config& config, const Target& target) {
  return loader.weights.has_prefix("mtp.") ? load_qwen3_5_mtp(loader, config, target) : nullptr;
}

std::unique_ptr<DraftModel> load_drafter(Loader& loader, const Config& config, Target& target) {
  if (std::ranges::count(target.traits().family.methods, "autoregressive") == 0) {
    reject("this model takes no draft model: it does not decode token by token");
  }
  const auto layout = config.get<std::string>("speculators_model_type", "");
  refuse_dflash_variants(loader.weights, config, layout);
  if (!layout.empty() && layout != "dflash" && layout != "eagle3") {
    fail("the drafter is of the kind '{}', which is not supported; expected DFlash, EAGLE-3 or MTP", printable(layout));
  }

  check_limits(config);
  const auto type = config.get<std::string>("model_type", "");
  if (layout == "eagle3") return load_eagle3(loader, config, target);
  if (layout == "dflash" || config.has("dflash_config")) return load_dflash(loader, config, target);
  if (is_assistant(type)) return load_gemma_assistant(loader, config, target);
  if (type == "qwen3_5_mtp") return load_qwen3_5_mtp(loader, config, target);
  if (config.has("draft_vocab_size") || loader.weights.has_prefix("midlayer."))
    return load_eagle3(loader, config, target);
  fail("the draft model (model_type '{}') is not a drafter that is supported; expected DFlash, EAGLE-3 or MTP",
       printable(type));
}

}  // namespace stretto
