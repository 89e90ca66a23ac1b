#include "base/dequantize.h"
#include "checkpoint/forwarding_weights.h"
#include "checkpoint/quantize/quantize.h"
#include "checkpoint/quantize/quantizer.h"

namespace stretto {
namespace {

class QuantizingWeights final : public ForwardingWeights {
 public:
  QuantizingWeights(std::unique_ptr<Weights> source, WeightFormat format)
      : ForwardingWeights(std::move(source)), format_(format) {}

 private:
  WeightView convert(const std::string& module, WeightView view) override {
    if (view.format == WeightFormat::kFp8) refuse_requantizing(module, "FP8");
    if (view.format == WeightFormat::kNvfp4) refuse_requantizing(module, "NVFP4");
    if (is_quantized(view.format)) refuse_requantizing(module, "MLX affine");
    if (!should_quantize(module, view.cols, format_)) return view;
    view = quantize_matrix(view, format_, module);
    release_pages();
    return view;
  }

  WeightFormat format_;
};

}  // namespace

std::unique_ptr<Weights> quantize_on_read(std::unique_ptr<Weights> source, WeightFormat format) {
  check_quantize_target(format);
  return std::make_unique<QuantizingWeights>(std::move(source), format);
}

}  // namespace stretto
