#include "checkpoint/formats/quantization_config.h"

#include <fnmatch.h>

#include <algorithm>
#include <vector>

#include "base/ascii.h"
#include "base/error.h"
#include "base/json.h"
#include "checkpoint/file.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

[[noreturn]] void refuse(std::string_view scheme) {
  fail(
      "{} quantization is not supported; use a checkpoint in BF16, F16, F32, FP8, NVFP4, AWQ, GPTQ, integer "
      "compressed-tensors, MLX affine or GGUF",
      printable(scheme));
}

std::string text_of(const Config& config, std::string_view key) { return config.get<std::string>(key, ""); }

// MLX's own key comes first: a conversion may keep its source's quantization_config.
Config find_scheme(const Config& config) {
  for (const Config& level : {config, config.child("text_config")}) {
    for (const char* key : {"quantization", "quantization_config", "compression_config"}) {
      if (level.has(key)) return level.child(key);
    }
  }
  return {};
}

void check_mlx(const Config& settings, AffineLayout layout) {
  const auto mode = settings.get<std::string>("mode", "affine");
  if (mode != "affine") refuse("MLX " + mode);
  if (layout.bits < 2 || layout.bits == 7 || layout.bits > 8) refuse(strformat("MLX {}-bit", layout.bits));
  if (layout.group_size != 32 && layout.group_size != 64 && layout.group_size != 128) {
    refuse(strformat("MLX group size {}", layout.group_size));
  }
}

ScaleTile read_tile(const Config& settings, std::string_view key) {
  const auto sizes = settings.get<std::vector<int>>(key);
  if (sizes.size() != 2 || sizes[0] < 1 || sizes[1] < 1) fail("{}: {} must be two sizes", settings.name(), key);
  return {sizes[0], sizes[1]};
}

// Whether one of the lists of modules that stay in floating point has this one, by name, by parent or by wildcard.
bool is_left_out(const Config& scheme, const std::string& module) {
  const auto matches = [&](const Json& entry) {
    if (!entry.is_string()) return false;
    const auto& pattern = entry.get_ref<const std::string&>();
    return fnmatch(pattern.c_str(), module.c_str(), 0) == 0 || module.starts_with(pattern + '.');
  };
  for (const Config& level : {scheme, scheme.child("quantization")}) {
    for (const char* key : {"ignore", "exclude_modules", "modules_to_not_convert"}) {
      if (level.has(key) && std::ranges::any_of(level.json().at(key), matches)) return true;
    }
  }
  return false;
}

}  // namespace

Config load_model_config(const std::filesystem::path& folder) {
  Config config = Config::load(folder / "config.json");
  if (!find_scheme(config).json().empty()) return config;
  for (const auto& [file, method] : {std::pair("hf_quant_config.json", "modelopt"), {"quantize_config.json", "gptq"}}) {
    if (!is_file(folder / file)) continue;
    Json merged = config.json();
    Json& scheme = merged["quantization_config"] = Config::load(folder / file).json();
    if (!scheme.contains("quant_method")) scheme["quant_method"] = method;
    return {std::move(merged), config.name()};
  }
  return config;
}

QuantizationConfig::QuantizationConfig(const Config& config) : scheme_(find_scheme(config)) {
  const std::string method = lower_case(text_of(scheme_, "quant_method"));
  if (method == "compressed-tensors") {
    read_compressed_tensors();
  } else if (method.starts_with("modelopt") || (method.empty() && scheme_.has("quant_algo"))) {
    read_modelopt();
  } else if (method == "fp8" || method == "fbgemm_fp8") {
    read_fp8();
  } else if (method == "gptq") {
    read_gptq();
  } else if (method == "awq") {
    read_awq();
  } else if (!method.empty()) {
    refuse(method);
  } else if (scheme_.has("load_in_4bit") || scheme_.has("load_in_8bit")) {
    refuse("bitsandbytes");
  } else if (scheme_.has("bits")) {
    mlx_ = true;
    const AffineLayout layout = {scheme_.size("bits"), scheme_.size("group_size")};
    check_mlx(scheme_, layout);
    expect_integers(layout.bits, layout.group_size);
  }
}

bool QuantizationConfig::is_quantized() const { return !scheme_.json().empty(); }

void QuantizationConfig::expect_integers(int bits, int group_size) {
  format_ = bits <= 4 ? WeightFormat::kAffine4 : WeightFormat::kAffine8;
  group_size_ = std::max(group_size, 0);  // -1 stands for a whole row.
}

void QuantizationConfig::read_compressed_tensors() {
  if (!scheme_.child("transform_config").json().empty()) refuse("compressed-tensors rotated (transform_config)");
  const auto sparsity = scheme_.child("sparsity_config").get<std::string>("format", "dense");
  if (sparsity != "dense") refuse("compressed-tensors " + sparsity);
  if (text_of(scheme_, "format") == "marlin-24") refuse("compressed-tensors marlin-24");
  const Config groups = scheme_.child("config_groups");
  for (const auto& group : groups.json().items()) {
    if (!group.value().is_object()) continue;
    const Config weights = groups.child(group.key()).child("weights");
    if (weights.json().empty()) continue;
    const int bits = weights.get<int>("num_bits", 8);
    const int group_size = weights.get<int>("group_size", 0);
    if (weights.get<std::string>("type", "int") == "int") {
      if (bits < 2 || bits > 8) refuse(strformat("compressed-tensors int{}", bits));
      if (text_of(weights, "strategy") == "block") refuse("compressed-tensors integer block");
      expect_integers(bits, group_size);
      const Json order = weights.json().value("actorder", Json());
      act_order_ |= order == "group" || order == "dynamic" || order == true;
    } else if (bits == 8) {
      if (group_size == 32) refuse("mxfp8");
      format_ = WeightFormat::kFp8;
      if (group_size > 0) fp8_tile_ = {1, group_size};
      if (weights.has("block_structure")) fp8_tile_ = read_tile(weights, "block_structure");
    } else {
      if (bits == 4 && group_size == 32) refuse("mxfp4");
      if (bits != 4 || group_size != kNvfp4GroupSize) {
        refuse(strformat("compressed-tensors FP{} in groups of {}", bits, group_size));
      }
      format_ = WeightFormat::kNvfp4;
    }
  }
}

void QuantizationConfig::read_modelopt() {
  const auto algorithm = scheme_.get<std::string>("quant_algo", text_of(scheme_.child("quantization"), "quant_algo"));
  if (algorithm == "FP8" || algorithm == "FP8_PER_CHANNEL_PER_TOKEN") {
    format_ = WeightFormat::kFp8;
  } else if (algorithm == "NVFP4" || algorithm == "W4A16_NVFP4" || algorithm == "MIXED_PRECISION") {
    format_ = WeightFormat::kNvfp4;
  } else if (!algorithm.empty()) {
    refuse("ModelOpt " + algorithm);
  }
}

void QuantizationConfig::read_fp8() {
  if (const auto type = scheme_.get<std::string>("fmt", "e4m3"); type != "e4m3") refuse("FP8 " + type);
  format_ = WeightFormat::kFp8;
  if (scheme_.has("weight_block_size")) fp8_tile_ = read_tile(scheme_, "weight_block_size");
}

void QuantizationConfig::read_gptq() {
  const auto layout = lower_case(scheme_.get("checkpoint_format", scheme_.get<std::string>("format", "gptq")));
  if (scheme_.get<bool>("is_marlin_format", false)) refuse("GPTQ marlin");
  if (layout != "gptq" && layout != "gptq_v2") refuse("GPTQ " + layout);
  const int bits = scheme_.get<int>("bits", 4);
  if (bits < 2 || bits > 8) refuse(strformat("GPTQ {}-bit", bits));
  expect_integers(bits, scheme_.get<int>("group_size", 0));
  zero_points_less_one_ = layout == "gptq";
  act_order_ = group_size_ > 0 && scheme_.get<bool>("desc_act", false) && !scheme_.get<bool>("static_groups", false);
}

void QuantizationConfig::read_awq() {
  const auto layout = lower_case(scheme_.get("version", scheme_.get<std::string>("format", "gemm")));
  if (layout != "gemm") refuse("AWQ " + layout);
  if (text_of(scheme_, "backend") == "llm-awq") refuse("llm-awq");
  if (const int bits = scheme_.get<int>("bits", 4); bits != 4) refuse(strformat("AWQ {}-bit", bits));
  expect_integers(4, scheme_.get<int>("group_size", 0));
}

AffineLayout QuantizationConfig::mlx_layout(std::string_view module, AffineLayout from_shapes) const {
  if (!mlx_) fail("{} is quantized, but config.json has no quantization settings", module);
  const auto entry = scheme_.json().find(module);
  const Config own = entry != scheme_.json().end() && entry->is_object() ? scheme_.child(module) : Config();
  const AffineLayout layout = {own.size("bits", from_shapes.bits), own.size("group_size", from_shapes.group_size)};
  check_mlx(own, layout);
  return layout;
}

WeightView QuantizationConfig::expected_view(const std::string& module, int rows, int cols) const {
  WeightView view{.rows = rows, .cols = cols};
  const auto mentions = [&](std::string_view word) { return module.find(word) != std::string::npos; };
  // Only MLX quantizes embedding tables and heads as a rule, and hardly anyone a vision tower.
  const bool usually_plain =
      mentions("vision") || mentions("visual") || (!mlx_ && (mentions("embed") || mentions("head")));
  if (usually_plain || act_order_ || is_left_out(scheme_, module)) return view;
  view.format = format_;
  view.group_size = group_size_ > 0 ? group_size_ : cols;
  if (format_ == WeightFormat::kNvfp4) {
    view.group_size = kNvfp4GroupSize;
    view.scale_type = FloatType::kE4m3;
  }
  const auto own = scheme_.json().find(module);
  if (mlx_ && own != scheme_.json().end() && own->is_object() && scheme_.child(module).get<int>("bits", 4) > 4) {
    view.format = WeightFormat::kAffine8;
  }
  return view;
}

}  // namespace stretto
