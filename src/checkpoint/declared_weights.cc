#include "checkpoint/declared_weights.h"

#include <limits>
#include <numeric>
#include <set>

#include "base/dequantize.h"
#include "base/error.h"
#include "base/json.h"
#include "checkpoint/file.h"
#include "checkpoint/formats/quantization_config.h"
#include "checkpoint/forwarding_weights.h"
#include "checkpoint/quantize/quantizer.h"

namespace stretto {
namespace {

class DeclaredWeights final : public Weights {
 public:
  DeclaredWeights(const std::filesystem::path& folder, const Config& config) : quantization_(config) {
    const std::filesystem::path index = folder / "model.safetensors.index.json";
    if (!is_file(index)) return;
    const Config weight_map = Config::load(index).child("weight_map");
    for (const auto& entry : weight_map.json().items()) names_.insert(entry.key());
  }

  bool has(std::string_view tensor) const override { return names_.contains(tensor); }

  bool has_prefix(std::string_view prefix) const override {
    const auto first = names_.lower_bound(prefix);
    return first != names_.end() && first->starts_with(prefix);
  }

  WeightView matrix(const std::string& module, int rows, int cols) override {
    return quantization_.expected_view(module, rows, cols);
  }

  WeightView stack(const std::string& module, int count, int rows, int cols) override {
    if (int64_t{count} * rows > std::numeric_limits<int>::max()) fail("{} has too many rows", module);
    return matrix(module, count * rows, cols);
  }

  std::vector<float> floats(const std::string& /*tensor*/, const std::vector<int64_t>& shape) override {
    return std::vector<float>(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()), 1.0F);
  }

  std::vector<int64_t> integers(const std::string& /*tensor*/, int64_t size) override {
    return std::vector<int64_t>(size);
  }

  void release_pages() override {}
  void skip(const std::function<bool(std::string_view tensor)>& /*unused*/) override {}
  void check_all_used() const override {}

 private:
  QuantizationConfig quantization_;
  std::set<std::string, std::less<>> names_;
};

class DeclaredQuantized final : public ForwardingWeights {
 public:
  DeclaredQuantized(std::unique_ptr<Weights> source, WeightFormat format)
      : ForwardingWeights(std::move(source)), format_(format) {}

 private:
  WeightView convert(const std::string& module, WeightView view) override {
    if (is_quantized(view.format)) refuse_requantizing(module, strformat("in {} bits", value_bits(view.format)));
    if (!should_quantize(module, view.cols, format_)) return view;
    return {.format = format_,
            .rows = view.rows,
            .cols = view.cols,
            .group_size = format_ == WeightFormat::kFp8 ? view.cols : kAffineGroupSize};
  }

  WeightFormat format_;
};

}  // namespace

std::unique_ptr<Weights> make_declared_weights(const std::filesystem::path& folder, const Config& config) {
  return std::make_unique<DeclaredWeights>(folder, config);
}

std::unique_ptr<Weights> declare_quantized(std::unique_ptr<Weights> source, WeightFormat format) {
  return std::make_unique<DeclaredQuantized>(std::move(source), format);
}

}  // namespace stretto
