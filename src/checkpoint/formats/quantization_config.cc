#include "checkpoint/formats/quantization_config.h"

#include <string>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

[[noreturn]] void refuse(std::string_view scheme) {
  fail(
      "{} quantization is not supported; use a checkpoint in BF16, F16, F32, MLX affine, FP8 with a scale per "
      "channel or tensor, or NVFP4",
      printable(scheme));
}

std::string text_of(const Config& config, std::string_view key) { return config.get<std::string>(key, ""); }

void check_mlx_mode(const Config& layout) {
  const auto mode = layout.get<std::string>("mode", "affine");
  if (mode != "affine") refuse("MLX " + mode);
}

void check_compressed_tensors(const Config& scheme) {
  if (!scheme.child("transform_config").json().empty()) refuse("compressed-tensors rotated (transform_config)");
  const auto sparsity = scheme.child("sparsity_config").get<std::string>("format", "dense");
  if (sparsity != "dense") refuse("compressed-tensors " + sparsity);
  const Config groups = scheme.child("config_groups");
  for (const auto& group : groups.json().items()) {
    if (!group.value().is_object() || !group.value().contains("weights")) continue;
    const Config weights = Config::parse(dump_json(group.value()), groups.name()).child("weights");
    if (weights.json().empty()) continue;
    const auto type = weights.get<std::string>("type", "int");
    const std::string strategy = text_of(weights, "strategy");
    const int bits = weights.get<int>("num_bits", 8);
    const int group_size = weights.get<int>("group_size", 0);
    if (type != "float") refuse(strformat("compressed-tensors {}{}", type, bits));
    if (bits == 4 && group_size == 32) refuse("mxfp4");
    if (bits == 8 && strategy == "block") refuse("block FP8");
    if (bits == 8 ? group_size > 0 : bits != 4 || group_size != 16) {
      refuse(strformat("compressed-tensors FP{} in groups of {}", bits, group_size));
    }
  }
}

void check_modelopt(const Config& scheme) {
  const auto algorithm = scheme.get<std::string>("quant_algo", text_of(scheme.child("quantization"), "quant_algo"));
  for (const char* known : {"", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"}) {
    if (algorithm == known) return;
  }
  refuse("ModelOpt " + algorithm);
}

void check_method(const Config& scheme) {
  const std::string method = text_of(scheme, "quant_method");
  if (method == "compressed-tensors") {
    check_compressed_tensors(scheme);
  } else if (method.starts_with("modelopt") || (method.empty() && scheme.has("quant_algo"))) {
    check_modelopt(scheme);
  } else if (method == "fp8" || method == "fbgemm_fp8") {
    if (scheme.has("weight_block_size")) refuse("block FP8");
  } else if (!method.empty()) {
    refuse(method);
  } else if (scheme.has("load_in_4bit") || scheme.has("load_in_8bit")) {
    refuse("bitsandbytes");
  }
}

}  // namespace

QuantizationConfig::QuantizationConfig(const Config& config) {
  // MLX's own key comes first: a conversion may keep its source's quantization_config.
  for (const Config& level : {config, config.child("text_config")}) {
    for (const char* key : {"quantization", "quantization_config", "compression_config"}) {
      if (!level.has(key)) continue;
      const Config scheme = level.child(key);
      check_method(scheme);
      if (scheme.has("bits")) {
        check_mlx_mode(scheme);
        mlx_ = scheme;
      }
      return;
    }
  }
}

AffineLayout QuantizationConfig::affine(std::string_view module) const {
  if (!mlx_.has("bits")) fail("{} is quantized, but config.json has no quantization settings", module);
  const auto entry = mlx_.json().find(module);
  const Config own = entry != mlx_.json().end() && entry->is_object() ? mlx_.child(module) : mlx_;
  check_mlx_mode(own);
  const AffineLayout layout = {own.size("bits", mlx_.size("bits")), own.size("group_size", mlx_.size("group_size"))};
  if (layout.bits < 2 || layout.bits == 7 || layout.bits > 8) refuse(strformat("MLX {}-bit", layout.bits));
  if (layout.group_size != 32 && layout.group_size != 64 && layout.group_size != 128) {
    refuse(strformat("MLX group size {}", layout.group_size));
  }
  return layout;
}

}  // namespace stretto
