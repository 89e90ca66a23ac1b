#include "models/drafters/registry.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/names.h"
#include "models/config_limits.h"
#include "models/drafters/draft_parts.h"
#include "models/drafters/drafters.h"
#include "models/families/qwen3_5.h"

namespace stretto {
namespace {

constexpr std::string_view kSupported = "expected DFlash, DFlash 2, DSpark, EAGLE-3, MTP or a plain model";

bool is_assistant(const std::string& type) { return type == "gemma4_assistant" || type == "gemma4_unified_assistant"; }

bool is_block_drafter(const Config& config) {
  const auto layout = config.get<std::string>("speculators_model_type", "");
  return layout == "dflash" || layout == "dflash2" || layout == "dspark" || config.has("dflash_config") ||
         names_architecture(config, "DSpark") || names_architecture(config, "DFlash");
}

// Most of these extend DFlash and keep its config, so they would pass for it.
void refuse_other_kinds(const Config& config) {
  const auto refuse = [](std::string_view kind) {
    fail("the drafter is of the kind '{}', which is not supported; {}", printable(kind), kSupported);
  };
  const auto layout = config.get<std::string>("speculators_model_type", "eagle3");
  if (layout != "eagle3" && layout != "dflash" && layout != "dflash2" && layout != "dspark") refuse(layout);
  for (const char* name : {"LiLiCorr", "DFly", "Domino", "Gemma4DSpark", "Gemma4Eagle3"}) {
    if (names_architecture(config, name)) refuse(name);
  }
  if (const auto projector = find_setting<std::string>(config, "projector_type"); projector && projector != "dspark") {
    fail("the drafter's projector_type '{}' is not supported; {}", printable(*projector), kSupported);
  }
}

}  // namespace

bool is_drafter(const Config& config) {
  const auto type = config.get<std::string>("model_type", "");
  return config.has("speculators_model_type") || is_block_drafter(config) || config.has("draft_vocab_size") ||
         names_architecture(config, "Eagle3") || is_assistant(type) || type == "qwen3_5_mtp";
}

std::unique_ptr<DraftModel> load_own_drafter(Loader& loader, const Config& config, const Target& target) {
  return loader.weights.has_prefix("mtp.") ? load_qwen3_5_mtp(loader, config, target) : nullptr;
}

std::unique_ptr<DraftModel> load_drafter(Loader& loader, const Config& config, Target& target) {
  if (std::ranges::count(target.traits().family.methods, "autoregressive") == 0) {
    reject("this model takes no draft model: it does not decode token by token");
  }
  refuse_other_kinds(config);
  check_limits(config);
  const auto type = config.get<std::string>("model_type", "");
  if (is_block_drafter(config)) return load_dflash(loader, config, target);
  if (is_assistant(type)) return load_gemma_assistant(loader, config, target);
  if (type == "qwen3_5_mtp") return load_qwen3_5_mtp(loader, config, target);
  if (is_drafter(config) || loader.weights.has_prefix("midlayer.")) return load_eagle3(loader, config, target);
  return load_plain_model(loader, config);
}

}  // namespace stretto
