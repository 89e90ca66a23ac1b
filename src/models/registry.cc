#include "models/registry.h"

#include "base/error.h"
#include "checkpoint/names.h"
#include "models/config_limits.h"
#include "models/drafters/registry.h"
#include "models/families/gemma.h"
#include "models/families/llama.h"
#include "models/families/qwen3_5.h"

namespace stretto {

std::unique_ptr<Target> load_target(Loader& loader, const Config& config, const std::filesystem::path& folder) {
  if (is_drafter(config))
    reject("this checkpoint is a drafter: give it as the draft model, beside the model it was made for");
  const auto type = config.get<std::string>("model_type");
  check_limits(config);
  if (type == "llama") return load_llama(loader, config);
  if (type == "qwen3" || type == "qwen3_moe") return load_qwen3(loader, config);
  if (type == "nemotron_labs_diffusion") return load_nemotron(loader, config, folder);
  if (type == "qwen3_5" || type == "qwen3_5_text" || type == "qwen3_5_moe" || type == "qwen3_5_moe_text") {
    return load_qwen3_5(loader, config);
  }
  if (type == "gemma4" || type == "gemma4_text") return load_gemma4(loader, config);
  if (type == "diffusion_gemma") return load_diffusion_gemma(loader, config);
  fail(
      "{}: model_type '{}' is not supported; expected llama, qwen3, qwen3_moe, qwen3_5, qwen3_5_moe, gemma4, "
      "diffusion_gemma or nemotron_labs_diffusion",
      config.name(), printable(type));
}

}  // namespace stretto
