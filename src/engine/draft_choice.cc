#include "engine/draft_choice.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/names.h"
#include "engine/text_files.h"
#include "models/config_keys.h"
#include "models/drafters/registry.h"

namespace stretto {
namespace {

struct KnownPair {
  std::string_view target;  // In lower case, without its owner.
  std::string_view drafter;
};

constexpr KnownPair kKnownPairs[] = {
    {"smollm2-1.7b", "HuggingFaceTB/SmolLM2-135M"},
    {"smollm2-1.7b-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"},
    {"smollm2-360m", "HuggingFaceTB/SmolLM2-135M"},
    {"smollm2-360m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"},
    {"qwen3-1.7b", "AngelSlim/Qwen3-1.7B_eagle3"},
    {"qwen3-4b", "z-lab/Qwen3-4B-DFlash-b16"},
    {"qwen3-8b", "z-lab/Qwen3-8B-DFlash-b16"},
    {"qwen3-14b", "deepseek-ai/dspark_qwen3_14b_block7"},
    {"qwen3-30b-a3b", "RedHatAI/Qwen3-30B-A3B-speculator.dflash"},
    {"qwen3-235b-a22b", "lmsys/Qwen3-235B-A22B-EAGLE3"},
    {"qwen3.5-4b", "z-lab/Qwen3.5-4B-DFlash"},
    {"qwen3.6-27b", "z-lab/Qwen3.6-27B-DFlash"},
    {"qwen3.6-35b-a3b", "incoai/Qwen3.6-35B-A3B-DFlash2"},
    {"qwen3.8-27b", "z-lab/Qwen3.8-27B-DFlash2"},
    {"gemma-4-e2b-it", "google/gemma-4-E2B-it-assistant"},
    {"gemma-4-e4b-it", "google/gemma-4-E4B-it-assistant"},
    {"gemma-4-26b-a4b-it", "google/gemma-4-26B-A4B-it-assistant"},
    {"gemma-4-31b-it", "google/gemma-4-31B-it-assistant"},
    {"llama-3.1-8b-instruct", "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"},
    {"meta-llama-3.1-8b-instruct", "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"},
};

// How the names of conversions go on after the original's. They keep its drafter, which a fine-tune may not.
constexpr std::string_view kConversions[] = {"awq",  "bf16", "f16",   "fp8",  "gguf", "gptq", "int4",
                                             "int8", "mlx",  "nvfp4", "4bit", "6bit", "8bit", "q2_",
                                             "q3_",  "q4_",  "q5_",   "q6_",  "q8_"};

bool is_named(std::string_view name, std::string_view original) {
  if (!name.starts_with(original)) return false;
  const std::string_view rest = name.substr(original.size());
  return rest.empty() || std::ranges::any_of(kConversions, [rest](std::string_view conversion) {
           return rest.substr(1).starts_with(conversion);
         });
}

// Either may have ids that the other lacks, such as markers that were added later.
void check_same_tokens(const ModelFiles& target, const ModelFiles& drafter) {
  const Tokenizer ours = load_tokenizer(target);
  const Tokenizer theirs = load_tokenizer(drafter);
  for (Token token = 0; token < std::min(ours.size(), theirs.size()); ++token) {
    const std::string_view expected = ours.bytes(token);
    const std::string_view found = theirs.bytes(token);
    if (found == expected || found.empty() || expected.empty()) continue;
    fail("the draft model {} has another tokenizer than {}: token {} is '{}' there, and '{}' in the model",
         drafter.name, target.name, token, printable(found), printable(expected));
  }
}

}  // namespace

std::string resolve_draft_model(const std::string& draft_model, const ModelFiles& target) {
  if (draft_model != "auto") return draft_model;
  std::string name = target.name.substr(target.name.find('/') + 1);
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  for (const KnownPair& pair : kKnownPairs) {
    if (!is_named(name, pair.target)) continue;
    log_message(LogLevel::kInfo, strformat("drafting with {}", pair.drafter));
    return std::string(pair.drafter);
  }
  log_message(LogLevel::kWarning, strformat("no draft model is known for {}; going on without one", target.name));
  return {};
}

void check_draft_files(const ModelFiles& target, const ModelFiles& drafter) {
  if (std::filesystem::exists(drafter.folder / "mask_embedding.pt")) {
    fail("the drafter {} has a mask_embedding.pt, which is not supported", drafter.name);
  }
  // Some EAGLE-3 configs look like a Llama's of one layer, and come with no tokenizer.
  if (is_drafter(drafter.config) || text_config(drafter.config).get<int>("num_hidden_layers", 0) == 1) return;
  check_same_tokens(target, drafter);
}

}  // namespace stretto
