#include "checkpoint/quantize/quantize.h"

#include <algorithm>
#include <cmath>

#include "base/format.h"
#include "checkpoint/fixtures.h"
#include "checkpoint/formats/tensor_files.h"
#include "checkpoint/random_weights.h"

namespace stretto {
namespace {

using enum WeightFormat;
using Floats = std::vector<float>;
using Quantize = FolderTest;

constexpr std::array kTargets = {kFp8, kAffine8, kAffine4};

double rms_difference(const Floats& a, const Floats& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += (a[i] - b.at(i)) * (a[i] - b.at(i));
  return std::sqrt(sum / a.size());
}

TEST(RandomWeights, HaveTheAskedFormatAndSpread) {
  for (const WeightFormat format : {kBf16, kF16, kF32, kAffine4, kAffine8, kFp8, kNvfp4}) {
    const auto weights = make_random_weights(format, 1);
    const WeightView view = weights->matrix("a", 4, 4096);
    const Floats values = dequantize(view);
    EXPECT_EQ(view.format, format);
    EXPECT_EQ((reinterpret_cast<uintptr_t>(view.values.data) | view.values.stride) % 16, 0);
    EXPECT_NEAR(rms_difference(values, Floats(values.size())), 0.02, 0.002);
    EXPECT_NE(values, dequantize(weights->matrix("b", 4, 4096)));
    EXPECT_EQ(weights->stack("large", 128, 1408, 2816).rows, 128 * 1408);
    EXPECT_EQ(values, dequantize(weights->matrix("a", 4, 4096)));
  }
  EXPECT_EQ(make_random_weights(kAffine4, 1)->matrix("a", 4, 72).format, kBf16);
}

TEST_F(Quantize, ErrsLessThanMlxOnTheSameWeights) {
  const auto read = [](Weights& weights, const std::string& prefix) {
    return dequantize(weights.matrix(prefix + "layers.0.mlp.up_proj", 384, 128));
  };
  const Floats exact = read(*open_model(model_folder("nemotron")), "encoder.");
  const auto error = [&](WeightFormat format) {
    return rms_difference(exact, read(*quantize_on_read(open_model(model_folder("nemotron")), format), "encoder."));
  };
  const double mlx =
      rms_difference(exact, read(*open_model(model_folder("nemotron-mlx-4bit")), "language_model.model."));
  const double size = rms_difference(exact, Floats(exact.size()));
  EXPECT_LT(mlx, size / 8);
  EXPECT_LT(error(kAffine4), mlx);
  EXPECT_LT(error(kAffine8), mlx / 16);
  EXPECT_LT(error(kFp8), size / 32);  // Three bits of mantissa: at most 1/16, and under half of that on average.
}

TEST_F(Quantize, HandlesFlatRowsAndRefusesNaN) {
  Floats flat(64, 0);
  flat.resize(128, -3.5);
  Floats broken(64, 1);
  broken[9] = NAN;
  save({{"flat.weight", DType::kF32, {2, 64}, flat},
        {"broken.weight", DType::kF32, {1, 64}, broken},
        {"narrow.weight", DType::kF32, {16, 8}, flat},
        {"mlp.gate.weight", DType::kF32, {2, 64}, flat}});
  for (const WeightFormat format : kTargets) {
    const auto weights = quantize_on_read(open(), format);
    EXPECT_EQ(weights->matrix("flat", 2, 64).format, format);
    EXPECT_EQ(dequantize(weights->matrix("flat", 2, 64)), flat);
    EXPECT_EQ(weights->matrix("narrow", 16, 8).format, kF32);
    EXPECT_EQ(weights->matrix("mlp.gate", 2, 64).format, kF32);
    EXPECT_FAILS(weights->matrix("broken", 1, 64), "cannot quantize broken");
  }
}

// Reads a stack back from the modules that the FP8 layout splits it into.
Floats read_split(Weights& weights, const std::string& module, int count, int rows, int cols) {
  const std::string prefix = module.substr(0, module.rfind('.'));
  const auto names = module.ends_with("gate_up_proj") ? std::vector{"gate_proj", "up_proj"} : std::vector{"down_proj"};
  Floats values;
  for (int expert = 0; expert < count; ++expert) {
    for (const char* name : names) {
      const Floats part =
          dequantize(weights.matrix(strformat("{}.{}.{}", prefix, expert, name), rows / names.size(), cols));
      values.insert(values.end(), part.begin(), part.end());
    }
  }
  return values;
}

TEST_F(Quantize, AWrittenFolderLoadsToTheSameBits) {
  const std::filesystem::path source = model_folder("diffusion-gemma");
  const TensorFiles files = TensorFiles::open(source);
  for (const WeightFormat format : kTargets) {
    const std::filesystem::path target = folder / std::to_string(static_cast<int>(format));
    write_quantized(source, target, format, {});
    const auto direct = quantize_on_read(open_model(source), format);
    const auto written = open_model(target);
    for (const auto& [name, tensor] : files.tensors) {
      const std::vector<int> shape(tensor.shape.begin(), tensor.shape.end());
      if (shape.size() < 2) {
        EXPECT_EQ(written->floats(name, tensor.shape), direct->floats(name, tensor.shape)) << name;
        continue;
      }
      const std::string module = name.substr(0, name.rfind(".weight"));
      const auto read = [&](Weights& weights) {
        return shape.size() == 2 ? weights.matrix(module, shape[0], shape[1])
                                 : weights.stack(module, shape[0], shape[1], shape[2]);
      };
      const auto mentions = [&](const char* word) { return module.find(word) != std::string::npos; };
      const bool kept = mentions("router") || mentions("vision") || (format == kFp8 && mentions("embed_tokens"));
      const WeightView expected = read(*direct);
      EXPECT_EQ(expected.format, kept ? kBf16 : format) << name;
      const Floats values = format == kFp8 && mentions("experts")
                                ? read_split(*written, module, shape[0], shape[1], shape[2])
                                : dequantize(read(*written));
      EXPECT_TRUE(values == dequantize(expected)) << name;
    }
    written->check_all_used();
    EXPECT_FAILS(write_quantized(target, folder / "again", kAffine4, {}), "already quantized");
    EXPECT_FAILS(quantize_on_read(open_model(target), kAffine4)->matrix("model.decoder.layers.0.mlp.up_proj", 192, 128),
                 "already quantized");
  }
}

TEST_F(Quantize, AFolderAppearsCompleteOrNotAtAll) {
  const std::filesystem::path source = model_folder("nemotron");
  const auto cancel = [](std::string_view, uint64_t done, uint64_t total) {
    if (done > total / 2) throw Error(ErrorKind::kFailure, "cancelled");
  };
  EXPECT_FAILS(write_quantized(source, folder / "out", kAffine4, cancel), "cancelled");
  EXPECT_FAILS(write_quantized(source, folder, kAffine4, {}), "already exists");
  EXPECT_FAILS(write_quantized(source, folder / "out", kNvfp4, {}), "fp8, int8 or int4");
  EXPECT_TRUE(std::filesystem::is_empty(folder));

  write_quantized(source, folder / "out/", kAffine4, {});
  EXPECT_EQ(list_files(folder / "out"), list_files(source));
  EXPECT_EQ(list_files(folder / "out/linear_spec_lora"), list_files(source / "linear_spec_lora"));
}

}  // namespace
}  // namespace stretto
