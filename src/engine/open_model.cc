#include "engine/open_model.h"

#include <algorithm>

#include "backend/devices.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/formats/weight_files.h"
#include "checkpoint/quantize/quantize.h"
#include "decode/method.h"
#include "engine/load_options.h"
#include "models/config_keys.h"

namespace stretto {
namespace {

ModelFiles fetch(const std::string& name, const FetchOptions& options) {
  const Checkpoint checkpoint = fetch_checkpoint(name, options);
  return {checkpoint.name, checkpoint.folder, checkpoint.weight_bytes, Config::load(checkpoint.folder / "config.json")};
}

ModelSource open_source(const ModelFiles& files, std::optional<WeightFormat> format) {
  std::unique_ptr<Weights> weights = open_weights(files.folder, files.config);
  if (format) weights = quantize_on_read(std::move(weights), *format);
  return {files.config, std::move(weights), files.folder};
}

bool is_quantized(const Config& config) { return config.has("quantization") || config.has("quantization_config"); }

std::unique_ptr<Backend> open_device(const ModelFiles& files, const EngineOptions& options) {
  return open_backend(options.device,
                      backend_options(options, is_quantized(files.config) || options.quantize != "none"));
}

// Sizes come from the config, except that only the files of a quantized checkpoint tell which tensors are in which
// format.
LoadedModel measure(const ModelFiles& files, const EngineOptions& options, std::unique_ptr<Backend> backend) {
  const WeightFormat format = parse_quantization(options.quantize).value_or(WeightFormat::kBf16);
  LoadedModel model = measure_model(std::move(backend), files.config, format);
  if (is_quantized(files.config)) model.totals.bytes = files.weight_bytes;
  return model;
}

}  // namespace

Config ModelFiles::optional_config(const char* file) const {
  return std::filesystem::exists(folder / file) ? Config::load(folder / file) : Config();
}

ModelFiles fetch_model(const EngineOptions& options, bool with_weights) {
  check_load_options(options);
  parse_quantization(options.quantize);
  return fetch(options.model, {options.revision, with_weights, options.on_progress});
}

LoadedModel open_model(const ModelFiles& files, const EngineOptions& options) {
  const std::optional<WeightFormat> format = parse_quantization(options.quantize);
  ModelSource target = open_source(files, format);
  std::optional<ModelSource> drafter;
  uint64_t drafter_bytes = 0;
  if (!options.draft_model.empty()) {
    const ModelFiles draft_files = fetch(options.draft_model, {.on_progress = options.on_progress});
    drafter = open_source(draft_files, is_quantized(draft_files.config) ? std::nullopt : format);
    drafter_bytes = format ? 0 : draft_files.weight_bytes;
  }

  // Refuse before loading: a system that runs out of memory may swap or kill rather than say so.
  std::unique_ptr<Backend> backend = open_device(files, options);
  if (const size_t available = backend->available_bytes(); files.weight_bytes + drafter_bytes > available) {
    LoadedModel sizes = measure(files, options, std::move(backend));
    backend = std::move(sizes.backend);
    if (const uint64_t needed = sizes.totals.bytes + drafter_bytes; needed > available) {
      fail("too little memory: the weights need {}, and {} has {} free; quantizing them takes less",
           format_bytes(needed), backend->properties().description, format_bytes(available));
    }
  }
  return load_model(std::move(backend), target, drafter ? &*drafter : nullptr,
                    {options.max_context, options.cache_bytes});
}

ModelInfo describe_model(const ModelFiles& files, const LoadedModel& model) {
  const TargetTraits& traits = model.target->traits();
  ModelInfo info{.name = files.name,
                 .family = files.config.get<std::string>("model_type"),
                 .methods = method_names(*model.target, model.drafter.get()),
                 .device = model.backend->properties().description,
                 .layers = traits.layers,
                 .hidden_size = traits.hidden_size,
                 .vocab_size = traits.vocab_size,
                 .max_context = model.memory.max_context > 0 ? model.memory.max_context : traits.max_context,
                 .takes_images = model.target->vision() != nullptr,
                 .parameters = model.totals.parameters,
                 .weight_bytes = model.totals.bytes,
                 .cache_bytes_per_token = model.cache_bytes_per_token(/*count_sliding=*/true)};
  return info;
}

ModelInfo inspect(const EngineOptions& options) {
  const ModelFiles files = fetch_model(options, /*with_weights=*/false);
  ModelInfo info = describe_model(files, measure(files, options, open_device(files, options)));
  if (text_config(files.config).get<int>("mtp_num_hidden_layers", 0) > 0) info.methods.emplace_back("mtp");
  return info;
}

void write_quantized_model(const EngineOptions& options, const std::string& folder) {
  const std::optional<WeightFormat> format = parse_quantization(options.quantize);
  if (!format) reject("no quantization was given; expected fp8, int8 or int4");
  write_quantized(fetch_model(options, /*with_weights=*/true).folder, folder, *format, options.on_progress);
}

}  // namespace stretto
