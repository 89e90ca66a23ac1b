#include "checkpoint/adapter/adapter_file.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/config.h"
#include "checkpoint/file.h"
#include "checkpoint/formats/tensor_files.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

struct Spelling {
  std::string_view suffix;
  std::optional<Tensor> LoraUpdate::*part;
  bool transposed = false;
};

constexpr Spelling kSpellings[] = {
    // PEFT.
    {".lora_A.weight", &LoraUpdate::down},
    {".lora_B.weight", &LoraUpdate::up},
    {".lora_embedding_A", &LoraUpdate::up, true},
    {".lora_embedding_B", &LoraUpdate::down, true},
    {".lora_magnitude_vector", &LoraUpdate::magnitude},
    {".lora_magnitude_vector.weight", &LoraUpdate::magnitude},
    // mlx-lm, and mlx-vlm before it took the same names.
    {".lora_a", &LoraUpdate::down, true},
    {".lora_b", &LoraUpdate::up, true},
    {".m", &LoraUpdate::magnitude},
    {".A", &LoraUpdate::down, true},
    {".B", &LoraUpdate::up, true},
};

bool remove_prefix(std::string_view& text, std::string_view prefix) {
  const bool found = text.starts_with(prefix);
  if (found) text.remove_prefix(prefix.size());
  return found;
}

// These variants of LoRA look like the plain one in their tensors, but do not add the same update to the same base.
void refuse_variants(const Config& config) {
  if (const auto type = config.get<std::string>("peft_type", "LORA"); type != "LORA") {
    fail("{}: peft_type '{}' is not supported; expected LORA", config.name(), printable(type));
  }
  if (const auto type = config.get<std::string>("fine_tune_type", "lora"); type != "lora" && type != "dora") {
    fail("{}: fine_tune_type '{}' is not supported; expected lora or dora", config.name(), printable(type));
  }
  for (const char* key :
       {"alora_invocation_tokens", "arrow_config", "fan_in_fan_out", "kasa_config", "layer_replication", "lora_bias",
        "target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"}) {
    if (const Json value = config.json().value(key, Json()); !value.empty() && value != false) {
      fail("{}: {} is not supported", config.name(), key);
    }
  }
  const Json start = config.json().value("init_lora_weights", Json());
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    fail("{}: init_lora_weights {} is not supported, since it changes the base model too; merge the adapter with PEFT",
         config.name(), printable(dump_json(start)));
  }
}

// PEFT matches the keys of `alpha_pattern` with the end of a module's name, as regular expressions. Plain names suffice
// for what its own tools write.
double peft_alpha(const Config& config, std::string_view module) {
  const Config patterns = config.child("alpha_pattern");
  for (const auto& item : patterns.json().items()) {
    std::string name = item.key();
    std::erase(name, '\\');
    const bool whole = name.starts_with('^');
    if (whole) name.erase(0, 1);
    if (!std::ranges::all_of(name, is_name_character)) {
      fail("{}: the pattern '{}' is not supported; expected a module's name", patterns.name(), printable(item.key()));
    }
    if (module == name || (!whole && module.ends_with("." + name))) return patterns.get<double>(item.key());
  }
  return config.get<double>("lora_alpha");
}

double read_scale(const Config& config, const LoraUpdate& update) {
  if (config.has("lora_parameters")) return config.child("lora_parameters").get<double>("scale");
  const auto rank = static_cast<double>(update.transposed ? update.up->shape.front() : update.up->shape.back());
  if (config.has("rank")) return config.get<double>("alpha") / rank;
  return peft_alpha(config, update.name) / (config.get<bool>("use_rslora", false) ? std::sqrt(rank) : rank);
}

void finish_update(const Config& config, bool from_mlx, LoraUpdate& update) {
  if (!update.up || !update.down || update.up->shape.size() < 2) {
    fail("the adapter does not have both of its matrices for {}", printable(update.name));
  }
  const bool is_embedding = update.name.find("embed_tokens") != std::string::npos;
  if (from_mlx && is_embedding) std::swap(update.up, update.down);
  if (from_mlx && (is_embedding || update.up->shape.size() == 3)) update.transposed = false;
  if (!from_mlx && update.transposed && update.magnitude) fail("DoRA on {} is not supported", printable(update.name));
  if (config.get<bool>("use_dora", false) && !update.magnitude) {
    fail("{} has use_dora, but the adapter has no magnitudes for {}", config.name(), printable(update.name));
  }
  update.scale = static_cast<float>(read_scale(config, update));
}

std::filesystem::path find_weights(const std::filesystem::path& folder) {
  for (const char* name : {"adapter_model.safetensors", "adapters.safetensors", "adapter_model.bin"}) {
    if (is_file(folder / name)) return folder / name;
  }
  fail("{} has no adapter_model.safetensors and no adapters.safetensors", folder.string());
}

}  // namespace

std::string_view common_name(std::string_view name) {
  while (remove_prefix(name, "model.") || remove_prefix(name, "language_model.")) {
  }
  return name;
}

AdapterFile AdapterFile::open(const std::filesystem::path& folder) {
  if (!is_file(folder / kAdapterConfig)) fail("{} is not an adapter: it has no {}", folder.string(), kAdapterConfig);
  const Config config = Config::load(folder / kAdapterConfig);
  refuse_variants(config);
  const bool from_mlx = config.has("lora_parameters") || config.has("rank");

  AdapterFile adapter{.head_follows_embedding = from_mlx || config.get<bool>("ensure_weight_tying", false)};
  const TensorFiles files = TensorFiles::open(find_weights(folder));
  for (const auto& [stored, tensor] : files.tensors) {
    std::string_view name = stored;
    remove_prefix(name, "base_model.model.");
    if (const auto type = float_type(tensor.type); !type || type == FloatType::kE4m3 || tensor.bytes.empty()) {
      fail("the adapter's tensor {} must hold BF16, F16 or F32 values", printable(name));
    }
    const auto* spelling =
        std::ranges::find_if(kSpellings, [&](const Spelling& s) { return name.ends_with(s.suffix); });
    if (spelling == std::end(kSpellings)) {
      constexpr std::string_view kWrapped = ".base_layer";  // PEFT's name for the layer under a LoRA.
      std::string plain(name);
      if (const size_t at = plain.find(kWrapped); at != std::string::npos) plain.erase(at, kWrapped.size());
      adapter.replacements[std::string(common_name(plain))] = {plain, tensor};
      continue;
    }
    name.remove_suffix(spelling->suffix.size());
    LoraUpdate& update = adapter.updates[std::string(common_name(name))];
    update.name = name;
    update.*spelling->part = tensor;
    update.transposed |= spelling->transposed;
  }
  if (adapter.updates.empty()) fail("the adapter in {} has no LoRA matrices", folder.string());
  for (auto& [_, update] : adapter.updates) finish_update(config, from_mlx, update);
  return adapter;
}

}  // namespace stretto
