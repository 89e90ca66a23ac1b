#include "engine/model_files.h"

#include <string_view>
#include <utility>

#include "checkpoint/adapter/adapter.h"
#include "checkpoint/declared_weights.h"
#include "checkpoint/file.h"
#include "checkpoint/formats/quantization_config.h"
#include "checkpoint/formats/weight_files.h"
#include "checkpoint/gguf/model.h"

namespace stretto {

ModelFiles::ModelFiles(Checkpoint checkpoint, std::optional<Checkpoint> lora)
    : Checkpoint(std::move(checkpoint)),
      config(gguf ? gguf::make_config(*gguf) : load_model_config(folder)),
      adapter(std::move(lora)) {}

std::filesystem::path ModelFiles::path_of(const char* file) const {
  if (adapter && is_file(adapter->folder / file)) return adapter->folder / file;
  return gguf ? "" : folder / file;
}

Config ModelFiles::optional_config(const char* file) const {
  const std::filesystem::path path = path_of(file);
  if (!path.empty()) return std::filesystem::exists(path) ? Config::load(path) : Config();
  if (file == std::string_view("generation_config.json")) return gguf::make_generation_config(*gguf);
  return file == std::string_view("tokenizer_config.json") ? gguf::make_tokenizer_config(*gguf) : Config();
}

bool ModelFiles::is_quantized() const {
  return gguf ? gguf->is_quantized() : QuantizationConfig(config).is_quantized();
}

std::unique_ptr<Weights> ModelFiles::open_weights(WeightDetail detail) const {
  if (!gguf && !has_weights && detail == WeightDetail::kShapes) return make_declared_weights(folder, config);
  std::unique_ptr<Weights> weights =
      gguf ? gguf::open_weights(gguf, config, detail) : stretto::open_weights(folder, config, detail);
  if (!adapter || (!adapter->has_weights && detail == WeightDetail::kShapes)) return weights;
  return merge_adapter(std::move(weights), adapter->folder);
}

}  // namespace stretto
