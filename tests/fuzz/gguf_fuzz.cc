// Reads a GGUF file as loading does: the header, the configs, the tokenizer's description and some tensors.
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/gguf/model.h"
#include "stretto/error.h"

namespace stretto::gguf {
namespace {

void ignoring_refusal(const std::function<void()>& read) {
  try {
    read();
  } catch (const Error&) {
    return;
  }
}

// Each is asked for in the shape of every tensor in the file, and in that with half its rows, which a fused one gives.
void read_tensors(const std::shared_ptr<const Model>& model) {
  const std::unique_ptr<Weights> weights = open_weights(model, make_config(*model), WeightDetail::kValues);
  for (const char* module : {"self_attn.q_proj", "linear_attn.out_proj", "linear_attn.in_proj_a"}) {
    const std::string name = std::string("model.layers.0.") + module + ".weight";
    if (!weights->has(name)) continue;
    for (const auto& [_, tensor] : model->header().tensors) {
      Shape shape = tensor.shape;
      ignoring_refusal([&] { weights->floats(name, shape); });
      shape.front() /= 2;
      ignoring_refusal([&] { weights->floats(name, shape); });
    }
  }
}

}  // namespace
}  // namespace stretto::gguf

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace stretto::gguf;
  ignoring_refusal([&] {
    const auto model = std::make_shared<const Model>(std::vector<FileStart>{{"input", {data, data + size}, size}});
    ignoring_refusal([&] { make_tokenizer_json(*model); });
    ignoring_refusal([&] { make_tokenizer_config(*model); });
    ignoring_refusal([&] { make_generation_config(*model); });
    read_tensors(model);
  });
  return 0;
}
