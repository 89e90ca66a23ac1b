#include "checkpoint/formats/weight_files.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/error.h"
#include "base/floats.h"
#include "checkpoint/formats/matrix_reader.h"
#include "checkpoint/formats/tensor_files.h"

namespace stretto {
namespace {

// These calibrate quantized activations and KV caches, for which we need no calibration.
bool is_activation_scale(std::string_view tensor) {
  constexpr auto kSubjects = std::to_array<std::string_view>(
      {"input", "output", "activation", "act", "q", "k", "v", "kv", "key", "value", "prob"});
  constexpr auto kQuantities =
      std::to_array<std::string_view>({"_global_scale", "_scale", "_scale_inv", "_scale_ub", "_zero_point"});
  if (tensor.ends_with("_quantizer._amax") || tensor.ends_with(".k_proj.k_bias") ||
      tensor.ends_with(".v_proj.v_bias")) {
    return true;  // ModelOpt's ranges, and the offsets of its affine KV cache.
  }
  std::string_view last = tensor.substr(tensor.rfind('.') + 1);
  // A stack of experts puts its own name in front: down_proj_input_scale.
  if (const size_t stack = last.find("_proj_"); stack != std::string_view::npos) last.remove_prefix(stack + 6);
  return std::ranges::any_of(kQuantities, [&](std::string_view quantity) {
    return last.ends_with(quantity) && std::ranges::count(kSubjects, last.substr(0, last.size() - quantity.size())) > 0;
  });
}

// compressed-tensors gives packed codes a name of their own, which models should not need to know.
TensorMap with_plain_names(TensorMap tensors, std::string_view source) {
  constexpr std::string_view kPacked = "_packed";
  TensorMap renamed;
  while (!tensors.empty()) {
    auto node = tensors.extract(tensors.begin());
    if (node.key().ends_with(".weight_packed")) node.key().resize(node.key().size() - kPacked.size());
    if (!renamed.insert(std::move(node)).inserted) fail("{} has a weight both packed and unpacked", source);
  }
  return renamed;
}

class FileWeights final : public Weights {
 public:
  FileWeights(const std::filesystem::path& path, const Config& config, WeightDetail detail)
      : quantization_(config),
        detail_(detail),
        files_(TensorFiles::open(path)),
        tensors_(with_plain_names(std::move(files_.tensors), path.string()), path.string()) {
    tensors_.skip(is_activation_scale);
  }

  // A matrix counts as `<module>.weight`, whatever its format calls its codes.
  bool has(std::string_view tensor) const override {
    constexpr std::string_view kWeight = "weight";
    return tensors_.has(tensor) ||
           (tensor.ends_with(kWeight) &&
            tensors_.has(strformat("{}qweight", tensor.substr(0, tensor.size() - kWeight.size()))));
  }

  bool has_prefix(std::string_view prefix) const override { return tensors_.has_prefix(prefix); }

  WeightView matrix(const std::string& module, int rows, int cols) override {
    return read_matrix(module, {rows, cols}, rows);
  }

  WeightView stack(const std::string& module, int count, int rows, int cols) override {
    return read_matrix(module, {count, rows, cols}, int64_t{count} * rows);
  }

  std::vector<float> floats(const std::string& name, const Shape& shape) override {
    const Tensor& tensor = tensors_.take(name, shape);
    const FloatType type = tensors_.wide_float_type(name);
    std::vector<float> values(tensor.bytes.size() / float_bytes(type));
    for (size_t i = 0; i < values.size(); ++i) values[i] = load_float(type, tensor.bytes.data(), i);
    return values;
  }

  std::vector<int64_t> integers(const std::string& name, int64_t size) override {
    const Tensor& tensor = tensors_.take(name, {size});
    const auto read = [&]<class T>(T /*type*/) {
      std::vector<int64_t> values(size);
      for (int64_t i = 0; i < size; ++i) values[i] = load_unaligned<T>(tensor.bytes.data(), i);
      return values;
    };
    switch (tensor.type) {
      case DType::kI64: return read(int64_t{});
      case DType::kI32: return read(int32_t{});
      case DType::kU32: return read(uint32_t{});
      case DType::kU8:
      case DType::kBool: return read(uint8_t{});
      default: tensors_.fail_type(name, "an integer type");
    }
  }

  void release_pages() override { files_.release_pages(); }
  void skip(const std::function<bool(std::string_view tensor)>& unused) override { tensors_.skip(unused); }
  void check_all_used() const override { tensors_.check_all_used(); }

 private:
  WeightView read_matrix(const std::string& module, const Shape& shape, int64_t rows) {
    if (rows > std::numeric_limits<int>::max()) fail("{}: {} has too many rows ({})", tensors_.source(), module, rows);
    const std::string name = tensors_.weight_of(module);
    const MatrixRequest request{
        tensors_, quantization_, detail_, module, name, shape, static_cast<int>(rows), static_cast<int>(shape.back())};
    if (tensors_.has(module + ".qweight")) return read_awq_or_gptq(request);
    if (tensors_.has(module + ".scales")) return read_mlx(request);
    const Tensor& values = tensors_.take(name);
    if (values.type == DType::kE4m3) return read_fp8(request);
    if (tensors_.has(name + "_scale")) {
      if (values.type == DType::kU8) return read_nvfp4(request);
      if (values.type == DType::kI8 || values.type == DType::kI32) return read_compressed_integers(request);
    }
    tensors_.wide_float_type(name);
    std::optional<WeightView> plain = plain_view(tensors_.take(name, shape));
    STRETTO_CHECK(plain.has_value());
    return *std::move(plain);
  }

  QuantizationConfig quantization_;
  WeightDetail detail_;
  TensorFiles files_;  // Its tensors have moved to the table.
  TypedTensors tensors_;
};

}  // namespace

std::unique_ptr<Weights> open_weights(const std::filesystem::path& folder_or_file, const Config& config,
                                      WeightDetail detail) {
  return std::make_unique<FileWeights>(folder_or_file, config, detail);
}

}  // namespace stretto
