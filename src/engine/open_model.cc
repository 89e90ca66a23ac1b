#include "engine/open_model.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "backend/devices.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/adapter/adapter.h"
#include "checkpoint/declared_weights.h"
#include "checkpoint/file.h"
#include "checkpoint/formats/quantization_config.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/parallel.h"
#include "checkpoint/quantize/quantize.h"
#include "decode/method.h"
#include "engine/calibration.h"
#include "engine/draft_choice.h"
#include "engine/load_options.h"
#include "engine/scheduling/memory_plan.h"
#include "engine/text_files.h"
#include "models/config_keys.h"
#include "models/drafters/registry.h"
#include "models/registry.h"

namespace stretto {
namespace {

using Judge = std::function<void(const Checkpoint&)>;
using FileJudge = std::function<void(const ModelFiles&)>;

// Fetches only the small files unless there is a `judge`, which is given them before any weight is downloaded.
Checkpoint fetch(const std::string& name, const std::string& revision, const EngineOptions& options,
                 const Judge& judge) {
  return fetch_checkpoint(name, {.revision = revision,
                                 .weights = judge != nullptr,
                                 .on_progress = options.on_progress,
                                 .adapter_folders = adapter_folders(),
                                 .before_weights = judge});
}

// The model is `options.model`, or the base that this names if it is an adapter. An adapter's weights come last.
ModelFiles fetch_target(const EngineOptions& options, const FileJudge& judge_files) {
  FetchOptions adapter_options{.weights = false, .on_progress = options.on_progress, .adapter = true};
  std::string adapter_name = options.adapter;
  std::optional<Checkpoint> adapter;
  if (!adapter_name.empty()) adapter = fetch_checkpoint(adapter_name, adapter_options);
  if (adapter && adapter->gguf) reject("the adapter {} is in GGUF; give its PEFT or MLX folder", adapter->name);
  const Judge judge = [&](const Checkpoint& small) { judge_files(ModelFiles(small, adapter)); };
  Checkpoint model = fetch(options.model, options.revision, options, judge_files ? judge : nullptr);

  if (const std::optional<std::string> base = base_model_of(model)) {
    if (adapter) reject("{} is itself an adapter, so it cannot take another", model.name);
    adapter_name = options.model;
    adapter_options.revision = options.revision;
    adapter = fetch_checkpoint(adapter_name, adapter_options);
    try {
      model = fetch(*base, "", options, judge_files ? judge : nullptr);
    } catch (const Error& error) {
      throw_error(error.kind(), strformat("the base model of the adapter {}: {}", adapter->name, error.what()));
    }
    model.name = adapter->name;
  }
  if (!adapter && !model.gguf) warn_of_unused_adapter(model);
  adapter_options.weights = true;
  if (adapter && judge_files) adapter = fetch_checkpoint(adapter_name, adapter_options);
  return ModelFiles(std::move(model), std::move(adapter));
}

// Fetches only the small files unless there is a `judge_files`.
std::optional<ModelFiles> fetch_drafter(const ModelFiles& target, const EngineOptions& options,
                                        const FileJudge& judge_files) {
  const std::string name = resolve_draft_model(options.draft_model, target);
  if (name.empty()) return std::nullopt;
  const Judge judge = [&](const Checkpoint& small) {
    const ModelFiles files(small);
    check_draft_files(target, files);
    judge_files(files);
  };
  ModelFiles files(fetch(name, "", options, judge_files ? judge : nullptr));
  check_draft_files(target, files);
  return files;
}

// Unless it is told otherwise, a drafter that is not quantized yet is quantized as its target is. A plain model in 16
// bits would cost too large a share of a quantized target's pass.
std::optional<WeightFormat> draft_format(const ModelFiles& target, const ModelFiles& drafter,
                                         const EngineOptions& options) {
  if (!options.draft_quantize.empty()) return parse_quantization(options.draft_quantize);
  if (drafter.is_quantized()) return std::nullopt;
  if (target.is_quantized() && !is_drafter(drafter.config)) return WeightFormat::kAffine8;
  return parse_quantization(options.quantize);
}

ModelSource open_source(const ModelFiles& files, std::optional<WeightFormat> format, WeightDetail detail) {
  std::unique_ptr<Weights> weights = files.open_weights(detail);
  if (format) {
    weights = (detail == WeightDetail::kShapes ? declare_quantized : quantize_on_read)(std::move(weights), *format);
  }
  return {files.config, std::move(weights), files.has_weights && !files.gguf ? files.folder : ""};
}

struct Sources {
  Sources(const ModelFiles& files, const std::optional<ModelFiles>& draft_files, const EngineOptions& options,
          WeightDetail detail)
      : target(open_source(files, parse_quantization(options.quantize), detail)) {
    if (!draft_files) return;
    drafter =
        std::make_unique<ModelSource>(open_source(*draft_files, draft_format(files, *draft_files, options), detail));
  }

  ModelSource target;
  std::unique_ptr<ModelSource> drafter;  // May be null.
};

std::unique_ptr<Backend> open_device(const ModelFiles& files, const EngineOptions& options) {
  return open_backend(options.device, backend_options(options, files.is_quantized() || options.quantize != "none"));
}

// A config tells only roughly which tensors are quantized, so the size of the files is the better guess, unless their
// weights are expanded as they load.
bool is_sized_by_files(const ModelFiles& files) {
  return !files.has_weights && !files.gguf && files.weight_bytes > 0 && files.is_quantized() &&
         !QuantizationConfig(files.config).has_act_order();
}

// A dry run of loading. It throws for whatever a real one would, as far as the files at hand show, except for a lack of
// memory.
LoadedModel measure(const ModelFiles& files, const std::optional<ModelFiles>& draft_files,
                    const EngineOptions& options) {
  if (wants_calibration(options) && (files.gguf || files.adapter)) {
    reject("int4-calibrated needs a safetensors checkpoint without an adapter; use int8 or int4");
  }
  const auto dry_run = [&](std::unique_ptr<Backend> backend, const std::optional<ModelFiles>& drafter) {
    Sources sources(files, drafter, options, WeightDetail::kShapes);
    LoadedModel model = measure_model(std::move(backend), sources.target, sources.drafter.get());
    if (options.activations == "fp8" && model.totals.fp8_parameters == 0) {
      reject("activations fp8 needs FP8 weights; add --quantize fp8, or use an FP8 checkpoint");
    }
    // A back end may pack codes as tightly as their values allow, which a dry run does not see.
    for (const auto& stored : {files.gguf, drafter ? drafter->gguf : nullptr}) {
      if (!stored || !model.backend->properties().packs_codes_tightly) continue;
      model.totals.bytes -= std::min(model.totals.bytes, stored->redundant_bytes());
    }
    return model;
  };
  if (!is_sized_by_files(files)) return dry_run(open_device(files, options), draft_files);
  LoadedModel alone = dry_run(open_device(files, options), std::nullopt);
  LoadedModel model = dry_run(std::move(alone.backend), draft_files);
  model.totals.bytes = model.totals.bytes - std::min(model.totals.bytes, alone.totals.bytes) + files.weight_bytes;
  return model;
}

// A config that does not match the weight files beside it is still worth describing, as while it is being edited.
LoadedModel measure_or_warn(const ModelFiles& files, const std::optional<ModelFiles>& draft_files,
                            const EngineOptions& options) {
  try {
    return measure(files, draft_files, options);
  } catch (const Error& error) {
    if (files.gguf || !files.has_weights || files.adapter) throw;
    ModelFiles small = files;
    small.has_weights = false;
    LoadedModel sizes = measure(small, draft_files, options);
    warn_once(strformat("this describes the config only, since the weights would be refused: {}", error.what()));
    return sizes;
  }
}

// A system that runs out of memory may swap or kill rather than say so.
void check_memory(const LoadedModel& sizes, const EngineOptions& options) {
  const size_t available = sizes.backend->available_bytes();
  if (sizes.totals.bytes > available) {
    fail("too little memory: the weights need {}, and {} has {} free; quantizing them takes less",
         format_bytes(sizes.totals.bytes), sizes.backend->properties().description, format_bytes(available));
  }
  plan_memory(sizes, {options.max_context, options.cache_bytes}, available - sizes.totals.bytes);
}

// Returns the device that the model was found to fit.
std::unique_ptr<Backend> check_model(const ModelFiles& files, const std::optional<ModelFiles>& draft_files,
                                     const EngineOptions& options) {
  LoadedModel sizes = measure(files, draft_files, options);
  check_memory(sizes, options);
  return std::move(sizes.backend);
}

}  // namespace

ModelFiles fetch_model(const EngineOptions& options, bool with_weights) {
  check_load_options(options);
  parse_quantization(options.quantize);
  wants_calibration(options);  // Refuses a calibration text that would not be used.
  if (!options.draft_quantize.empty()) {
    if (options.draft_model.empty()) reject("draft_quantize was given, but no draft_model");
    parse_quantization(options.draft_quantize);
  }
  if (!with_weights) return fetch_target(options, nullptr);
  return fetch_target(options, [&](const ModelFiles& files) {
    const LoadedModel sizes = measure(files, fetch_drafter(files, options, nullptr), options);
    load_text_files(files, options);
    check_memory(sizes, options);
  });
}

LoadedModel open_model(const ModelFiles& files, const EngineOptions& options) {
  const ThreadLimit limit(options.threads);
  const std::optional<ModelFiles> draft_files =
      fetch_drafter(files, options, [&](const ModelFiles& small) { check_model(files, small, options); });
  Sources sources(files, draft_files, options, WeightDetail::kValues);
  std::unique_ptr<Backend> device = check_model(files, draft_files, options);
  if (wants_calibration(options)) sources.target.weights = open_calibrated_weights(files, options);
  return load_model(std::move(device), sources.target, sources.drafter.get(),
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
  const LoadedModel sizes = measure_or_warn(files, fetch_drafter(files, options, nullptr), options);
  // A folder that holds little more than a config can still be described.
  if (files.weight_bytes > 0 || is_file(files.folder / "tokenizer.json")) load_text_files(files, options);

  ModelInfo info = describe_model(files, sizes);
  if (options.max_context > 0) info.max_context = options.max_context;
  const bool tensors_unknown = !files.has_weights && !files.gguf;
  if (tensors_unknown && !sizes.drafter && text_config(files.config).get<int>("mtp_num_hidden_layers", 0) > 0) {
    info.methods.emplace_back("mtp");
  }
  info.free_bytes = sizes.backend->available_bytes();
  try {
    check_memory(sizes, options);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kFailure) throw;
    info.fits = false;
  }
  return info;
}

void write_quantized_model(const EngineOptions& options, const std::string& folder) {
  check_load_options(options);
  const ThreadLimit limit(options.threads);
  const std::optional<WeightFormat> format = parse_quantization(options.quantize);
  if (!format) reject("no quantization was given; expected fp8, int8 or int4");
  const bool calibrated = wants_calibration(options);
  const auto judge = [](const ModelFiles& files) {
    if (files.adapter) reject("an adapter is merged only at load; give it with --adapter and --quantize there");
    if (files.gguf) reject("{} is in GGUF; quantize the model's safetensors checkpoint instead", files.name);
    if (files.is_quantized()) reject("{} is already quantized; quantize the original instead", files.name);
  };
  const ModelFiles files = fetch_target(options, judge);
  judge(files);
  if (calibrated) return write_calibrated_model(files, options, folder);
  write_quantized(files.folder, folder, *format, options.on_progress);
}

}  // namespace stretto
