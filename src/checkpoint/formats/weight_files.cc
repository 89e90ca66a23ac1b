#include "checkpoint/formats/weight_files.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <unordered_set>

#include "base/dequantize.h"
#include "base/error.h"
#include "base/floats.h"
#include "checkpoint/formats/quantization_config.h"
#include "checkpoint/formats/tensor_files.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

constexpr int kNvfp4GroupSize = 16;
constexpr size_t kUnusedNamesShown = 3;

// These calibrate quantized activations and caches, which we keep in floating point.
bool is_activation_scale(std::string_view tensor) {
  const std::string_view last = tensor.substr(tensor.rfind('.') + 1);
  return last == "input_scale" || last == "input_global_scale" || last == "output_scale" || last == "q_scale" ||
         last == "k_scale" || last == "v_scale" || last == "prob_scale";
}

// Repacks a little-endian stream of `bits`-bit codes to the width of the view's format.
std::vector<std::byte> widen_codes(const WeightView& view, int bits) {
  const int wide_bits = value_bits(view.format);
  const size_t octets = static_cast<size_t>(view.rows) * view.cols / 8;  // Eight codes fill whole bytes at any width.
  std::vector<std::byte> wide(octets * wide_bits);
  for (size_t octet = 0; octet < octets; ++octet) {
    uint64_t from = 0;
    uint64_t to = 0;
    std::memcpy(&from, view.values.data + octet * bits, bits);
    for (int i = 0; i < 8; ++i) to |= (from >> i * bits & ((1U << bits) - 1)) << i * wide_bits;
    std::memcpy(&wide[octet * wide_bits], &to, wide_bits);
  }
  return wide;
}

class FileWeights final : public Weights {
 public:
  FileWeights(const std::filesystem::path& path, const Config& config)
      : quantization_(config), files_(TensorFiles::open(path)), name_(path.string()) {
    // compressed-tensors gives NVFP4 codes a name of their own, which models should not need to know.
    constexpr std::string_view kPacked = "_packed";
    TensorMap renamed;
    for (auto next = files_.tensors.begin(); next != files_.tensors.end();) {
      auto node = files_.tensors.extract(next++);
      if (node.key().ends_with(".weight_packed")) node.key().resize(node.key().size() - kPacked.size());
      if (!renamed.insert(std::move(node)).inserted) fail("{} has a weight both packed and unpacked", name_);
    }
    files_.tensors = std::move(renamed);
    skip(is_activation_scale);
  }

  bool has(std::string_view tensor) const override { return files_.tensors.contains(tensor); }

  bool has_prefix(std::string_view prefix) const override {
    const auto first = files_.tensors.lower_bound(prefix);
    return first != files_.tensors.end() && first->first.starts_with(prefix);
  }

  WeightView matrix(const std::string& module, int rows, int cols) override {
    return read_matrix(module, {rows, cols}, rows);
  }

  WeightView stack(const std::string& module, int count, int rows, int cols) override {
    return read_matrix(module, {count, rows, cols}, int64_t{count} * rows);
  }

  std::vector<float> floats(const std::string& name, const Shape& shape) override {
    const Tensor& tensor = take(name, shape);
    const FloatType type = wide_float_type(name, tensor);
    std::vector<float> values(tensor.bytes.size() / float_bytes(type));
    for (size_t i = 0; i < values.size(); ++i) values[i] = load_float(type, tensor.bytes.data(), i);
    return values;
  }

  std::vector<int64_t> integers(const std::string& name, int64_t size) override {
    const Tensor& tensor = take(name, {size});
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
      default: fail_type(name, tensor, "an integer type");
    }
  }

  void release_pages() override { files_.release_pages(); }

  void skip(const std::function<bool(std::string_view tensor)>& unused) override {
    for (const auto& [name, tensor] : files_.tensors) {
      if (unused(name)) used_.insert(&tensor);
    }
  }

  void check_all_used() const override {
    const size_t count = files_.tensors.size() - used_.size();
    if (count == 0) return;
    std::vector<std::string> shown;
    for (const auto& [name, tensor] : files_.tensors) {
      if (shown.size() < kUnusedNamesShown && !used_.contains(&tensor)) shown.push_back(printable(name));
    }
    if (count > shown.size()) shown.push_back(strformat("and {} more", count - shown.size()));
    fail("{} has tensors that its config.json does not call for: {}", name_, join(shown, ", "));
  }

 private:
  const Tensor& take(const std::string& name) {
    const auto found = files_.tensors.find(name);
    if (found == files_.tensors.end()) fail("{} has no tensor {}", name_, name);
    used_.insert(&found->second);
    return found->second;
  }

  const Tensor& take(const std::string& name, const Shape& shape) {
    const Tensor& tensor = take(name);
    if (tensor.shape == shape) return tensor;
    fail("{}: tensor {} has the shape {}, but config.json calls for {}", name_, name, format_shape(tensor.shape),
         format_shape(shape));
  }

  const Tensor& take(const std::string& name, const Shape& shape, DType type) {
    if (take(name).type != type) fail_type(name, take(name), dtype_name(type));
    return take(name, shape);
  }

  [[noreturn]] void fail_type(std::string_view name, const Tensor& tensor, std::string_view expected) const {
    fail("{}: tensor {} has the type {}, but must have {}", name_, name, dtype_name(tensor.type), expected);
  }

  FloatType wide_float_type(std::string_view name, const Tensor& tensor) const {
    const std::optional<FloatType> type = float_type(tensor.type);
    if (!type || type == FloatType::kE4m3) fail_type(name, tensor, "BF16, F16 or F32");
    return *type;
  }

  int64_t count_groups(std::string_view name, const WeightView& view) const {
    if (view.cols % view.group_size == 0) return view.cols / view.group_size;
    fail("{}: the {} columns of {} do not divide into groups of {}", name_, view.cols, name, view.group_size);
  }

  WeightView read_matrix(const std::string& module, const Shape& shape, int64_t rows) {
    if (rows > std::numeric_limits<int>::max()) fail("{}: {} has too many rows ({})", name_, module, rows);
    if (has(module + ".qweight")) fail("{}: GPTQ and AWQ quantization are not supported", name_);
    const std::string name = has(module) ? module : module + ".weight";
    const Tensor& values = take(name);
    WeightView view{.rows = static_cast<int>(rows), .cols = static_cast<int>(shape.back())};
    if (has(module + ".scales")) return read_affine(view, module, name, shape);
    if (values.type == DType::kE4m3) return read_fp8(view, name, shape);
    if (values.type == DType::kU8 && has(name + "_scale")) return read_nvfp4(view, name, shape);
    std::optional<WeightView> plain = plain_view(values);
    if (!plain) wide_float_type(name, values);
    take(name, shape);
    STRETTO_CHECK(plain.has_value());
    return *std::move(plain);
  }

  WeightView read_affine(WeightView view, const std::string& module, const std::string& name, const Shape& shape) {
    const AffineLayout layout = quantization_.affine(module);
    view.format = layout.bits <= 4 ? WeightFormat::kAffine4 : WeightFormat::kAffine8;
    view.group_size = layout.group_size;
    const Shape group_shape = with_last(shape, count_groups(name, view));
    const Tensor& codes = take(name, with_last(shape, shape.back() * layout.bits / 32), DType::kU32);
    const Tensor& scales = take(module + ".scales", group_shape);
    const Tensor& biases = take(module + ".biases", group_shape, scales.type);
    view.scale_type = wide_float_type(module + ".scales", scales);
    view.values = rows_of(codes);
    view.scales = rows_of(scales);
    view.biases = rows_of(biases);
    std::shared_ptr<const void> codes_owner = codes.owner;
    if (layout.bits != value_bits(view.format)) {
      const auto wide = std::make_shared<const std::vector<std::byte>>(widen_codes(view, layout.bits));
      view.values = {wide->data(), wide->size() / view.rows};
      codes_owner = wide;
    }
    view.owner = own({codes_owner, scales.owner, biases.owner});
    return view;
  }

  WeightView read_fp8(WeightView view, const std::string& name, const Shape& shape) {
    const Tensor& codes = take(name, shape);
    if (has(name + "_scale_inv")) fail("{}: block FP8 quantization is not supported", name_);
    const Tensor& scales = take(name + "_scale");
    view.format = WeightFormat::kFp8;
    view.group_size = view.cols;
    view.scale_type = wide_float_type(name + "_scale", scales);
    const size_t scale_bytes = float_bytes(view.scale_type);
    const bool per_tensor = scales.bytes.size() == scale_bytes;
    if (!per_tensor && scales.shape != Shape(shape.begin(), shape.end() - 1))
      take(name + "_scale", with_last(shape, 1));
    view.values = rows_of(codes);
    view.scales = {scales.bytes.data(), per_tensor ? 0 : scale_bytes};
    view.owner = own({codes.owner, scales.owner});
    return view;
  }

  WeightView read_nvfp4(WeightView view, const std::string& name, const Shape& shape) {
    view.format = WeightFormat::kNvfp4;
    view.group_size = kNvfp4GroupSize;
    view.scale_type = FloatType::kE4m3;
    const Tensor& scales = take(name + "_scale", with_last(shape, count_groups(name, view)), DType::kE4m3);
    const Tensor& codes = take(name, with_last(shape, view.cols / 2));
    view.values = rows_of(codes);
    view.scales = rows_of(scales);
    // ModelOpt stores a factor, and compressed-tensors a divisor.
    view.global_scale = has(name + "_global_scale") ? 1 / scalar(name + "_global_scale") : scalar(name + "_scale_2");
    if (!std::isfinite(view.global_scale)) fail("{}: the global scale of {} is not finite", name_, name);
    view.owner = own({codes.owner, scales.owner});
    return view;
  }

  float scalar(const std::string& name) { return floats(name, take(name).shape.empty() ? Shape{} : Shape{1})[0]; }

  // A module's tensors may lie in different shards.
  static std::shared_ptr<const void> own(std::vector<std::shared_ptr<const void>> owners) {
    return std::make_shared<const std::vector<std::shared_ptr<const void>>>(std::move(owners));
  }

  QuantizationConfig quantization_;
  TensorFiles files_;
  std::string name_;
  std::unordered_set<const Tensor*> used_;
};

}  // namespace

std::unique_ptr<Weights> open_weights(const std::filesystem::path& folder_or_file, const Config& config) {
  return std::make_unique<FileWeights>(folder_or_file, config);
}

}  // namespace stretto
