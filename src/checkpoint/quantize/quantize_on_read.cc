#include "base/dequantize.h"
#include "checkpoint/quantize/quantize.h"
#include "checkpoint/quantize/quantizer.h"

namespace stretto {
namespace {

class QuantizingWeights final : public Weights {
 public:
  QuantizingWeights(std::unique_ptr<Weights> source, WeightFormat format)
      : source_(std::move(source)), format_(format) {}

  bool has(std::string_view tensor) const override { return source_->has(tensor); }
  bool has_prefix(std::string_view prefix) const override { return source_->has_prefix(prefix); }

  WeightView matrix(const std::string& module, int rows, int cols) override {
    return convert(module, source_->matrix(module, rows, cols));
  }

  WeightView stack(const std::string& module, int count, int rows, int cols) override {
    return convert(module, source_->stack(module, count, rows, cols));
  }

  std::vector<float> floats(const std::string& tensor, const std::vector<int64_t>& shape) override {
    return source_->floats(tensor, shape);
  }

  std::vector<int64_t> integers(const std::string& tensor, int64_t size) override {
    return source_->integers(tensor, size);
  }

  void release_pages() override { source_->release_pages(); }
  void skip(const std::function<bool(std::string_view tensor)>& unused) override { source_->skip(unused); }
  void check_all_used() const override { source_->check_all_used(); }

 private:
  WeightView convert(const std::string& module, WeightView view) {
    if (view.format == WeightFormat::kFp8) refuse_requantizing(module, "FP8");
    if (view.format == WeightFormat::kNvfp4) refuse_requantizing(module, "NVFP4");
    if (is_quantized(view.format)) refuse_requantizing(module, "MLX affine");
    if (!should_quantize(module, view.cols, format_)) return view;
    view = quantize_matrix(view, format_, module);
    source_->release_pages();
    return view;
  }

  std::unique_ptr<Weights> source_;
  WeightFormat format_;
};

}  // namespace

std::unique_ptr<Weights> quantize_on_read(std::unique_ptr<Weights> source, WeightFormat format) {
  check_quantize_target(format);
  return std::make_unique<QuantizingWeights>(std::move(source), format);
}

}  // namespace stretto
