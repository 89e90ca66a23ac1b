#include "engine/load_options.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/spelling.h"

namespace stretto {
namespace {

using enum LoadLevel;
using Options = EngineOptions;

// clang-format off
constexpr LoadOption kLoadOptions[] = {
  {"model", "", kFiles, &Options::model, "A checkpoint folder, a GGUF file, or a name on the Hugging Face Hub"},
  {"revision", "--revision", kFiles, &Options::revision, "A branch, tag or commit of a Hub model"},
  {"adapter", "--adapter,--adapter-path", kFiles, &Options::adapter, "A LoRA to merge into the weights: a folder or a Hub name"},
  {"quantize", "--quantize", kFiles, &Options::quantize, "Convert the weights: none, fp8, int8, int4 or int4-calibrated"},
  {"calibration", "--calibration", kFiles, &Options::calibration, "A text file for int4-calibrated (default: text that the model writes)"},
  {"threads", "--threads", kFiles, &Options::threads, "CPU threads (default: one per core)", 1024},
  {"device", "--device", kMemory, &Options::device, "auto, cpu or cuda"},
  {"draft_model", "--draft-model", kMemory, &Options::draft_model, "A drafter for speculative decoding, or auto for a known one"},
  {"draft_quantize", "--draft-quantize", kMemory, &Options::draft_quantize, "Convert the drafter's weights (default: as --quantize)"},
  {"kv_cache", "--kv-cache", kMemory, &Options::kv_cache, "The KV cache's format: auto; f32 or f16 on a CPU; bf16 or fp8 on a GPU"},
  {"activations", "--activations", kMemory, &Options::activations, "auto, or fp8 for FP8 arithmetic on FP8 weights"},
  {"max_context", "--max-context", kMemory, &Options::max_context, "Prompt plus reply, in tokens (default: the model's)", 1 << 24},
  {"cache_bytes", "--cache-memory", kMemory, &Options::cache_bytes, "The most that the KV cache may take, such as 4GB (default: what is free)"},
  {"prefix_cache", "--no-prefix-cache", kRunning, &Options::prefix_cache, "Do not reuse the work on earlier prompts"},
  {"chat_template", "--chat-template", kRunning, &Options::chat_template, "A Jinja file to use in place of the checkpoint's template"},
  {"lenient", "--lenient", kRunning, &Options::lenient, "Warn of an option that does not apply to the method, and go on"},
  {"parallel", "--parallel", kServing, &Options::parallel, "How many requests run at once (default: by the device, method and memory)", 1024},
  {"max_queue", "", kServing, &Options::max_queue, "How many more may wait; 0 is no limit", 1 << 24},
};
// clang-format on

KvFormat parse_kv_format(std::string_view name) {
  if (name == "auto") return KvFormat::kAuto;
  if (name == "f32") return KvFormat::kF32;
  if (name == "f16") return KvFormat::kF16;
  if (name == "bf16") return KvFormat::kBf16;
  if (name == "fp8") return KvFormat::kFp8;
  reject("unknown kv_cache '{}'; expected auto, f32, f16, bf16 or fp8", name);
}

template <class T>
void read_field(const std::string& name, const Json& value, T& field) {
  if constexpr (std::is_same_v<T, std::string>) {
    if (!value.is_string()) reject("{} must be a string", name);
  } else if constexpr (std::is_same_v<T, bool>) {
    if (!value.is_boolean()) reject("{} must be true or false", name);
  } else {
    const double number = value.is_number() ? value.get<double>() : -1;
    if (number < 0 || number >= static_cast<double>(std::numeric_limits<T>::max()) || number != std::floor(number)) {
      reject("{} must be a whole number, at least 0", name);
    }
  }
  field = value.get<T>();
}

}  // namespace

std::span<const LoadOption> load_options() { return kLoadOptions; }

void check_load_options(const EngineOptions& options) {
  if (options.model.empty()) reject("no model was given");
  for (const LoadOption& option : kLoadOptions) {
    const auto* field = std::get_if<int EngineOptions::*>(&option.field);
    if (field == nullptr) continue;
    if (const int value = options.**field; value < 0 || value > option.max) {
      reject("{} is {}; expected 0 to {}", option.name, value, option.max);
    }
  }
  backend_options(options, false);
}

EngineOptions read_load_options(std::string_view json) {
  const Json fields = parse_json(json, "the engine's options", ErrorKind::kInvalidArgument);
  if (!fields.is_object()) reject("the engine's options must be a JSON object");
  EngineOptions options;
  for (const auto& item : fields.get_ref<const Json::object_t&>()) {
    const auto* option = std::ranges::find(kLoadOptions, item.first, &LoadOption::name);
    if (option == std::end(kLoadOptions)) {
      std::vector<std::string> names;
      for (const LoadOption& known : kLoadOptions) names.emplace_back(known.name);
      reject("unknown engine option '{}'{}", item.first, suggest_name(item.first, names));
    }
    if (item.second.is_null()) continue;
    std::visit([&](auto field) { read_field(item.first, item.second, options.*field); }, option->field);
  }
  return options;
}

BackendOptions backend_options(const EngineOptions& options, bool quantized_weights) {
  if (options.activations != "auto" && options.activations != "fp8") {
    reject("unknown activations '{}'; expected auto or fp8", options.activations);
  }
  return {.threads = options.threads,
          .kv_cache = parse_kv_format(options.kv_cache),
          .quantized_weights = quantized_weights,
          .fp8_activations = options.activations == "fp8"};
}

}  // namespace stretto
