// What only the GPU has: replayed graphs, memory that grows in mid-pass, matmuls large enough to be split, and FP8
// activations.
#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "backend/devices.h"
#include "backend/harness.h"
#include "base/floats.h"
#include "stretto/error.h"

namespace stretto {
namespace {

// These reach every tile width, with the splits apart and together, and several items for a block of threads.
constexpr int kRowCounts[] = {1,   8,   9,   16,  17,  33,  65,   72,   80,   100,  130,  160,  192,  200,
                              256, 300, 440, 500, 670, 750, 1100, 1400, 1800, 2048, 2300, 2680, 3500, 4090};

class CudaTest : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (!on_gpu()) GTEST_SKIP();
  }

  template <class T>
  DeviceSpan<const T> upload_input(const std::vector<T>& values) {
    return backend().upload_input(std::span(values));
  }

  static const float* row_address(const Rows& rows, int row) {
    return reinterpret_cast<const float*>(rows.slice(row, 1).data);
  }
};
STRETTO_ON_EVERY_BACKEND(CudaTest);

TEST_P(CudaTest, AReplayedPassSeesNewStagedValuesAndArguments) {
  constexpr int kPasses = 12;
  const Rows source = random_rows(kPasses, 40);
  const Rows picked = make_rows(1, 40);
  const Floats values = read(source);
  for (int pass = 0; pass < kPasses; ++pass) {
    const float scale = pass % 6 < 5 ? 1 : 2;
    backend().gather(upload_input(std::vector{row_address(source, pass)}), picked);
    backend().combine({.a = picked, .a_scale = scale, .out = picked});
    Floats expected = values.slice(pass, 1);
    for (float& value : expected.values) value *= scale;
    EXPECT_TRUE(same_bits(read(picked), expected)) << "pass " << pass;
  }
}

TEST_P(CudaTest, StagedMemoryStaysValidWhileItGrows) {
  const Rows out = make_rows(4, 8);
  for (int pass = 0; pass < 2; ++pass) {
    Floats expected(out.count, out.width);
    std::vector<const float*> tails;
    for (int row = 0; row < out.count; ++row) {
      std::vector<float> values(1000 << 4 * row);
      std::iota(values.begin(), values.end(), static_cast<float>(pass));
      tails.push_back(upload_input(values).data + values.size() - out.width);
      std::copy(values.end() - out.width, values.end(), &expected(row, 0));
    }
    backend().gather(upload_input(tails), out);
    EXPECT_TRUE(same_bits(read(out), expected));
  }
}

TEST_P(CudaTest, AbandonedOpsNeverRun) {
  const Rows x = random_rows(2, 8);
  const Floats before = read(x);
  backend().combine({.a = x, .a_scale = 2, .out = x});
  backend().abandon();
  EXPECT_TRUE(same_bits(read(x), before));
}

TEST_P(CudaTest, EveryTilingOfASplitKMatmulGivesTheSameBits) {
  const int all_rows = brief() ? 140 : 4500;
  constexpr int kInputs = 2240;
  constexpr int kOutputs = 1000;
  const Rows x = random_rows(all_rows, kInputs, operand());
  const Rows out = make_rows(all_rows, kOutputs);
  const Floats last_rows = read(x.slice(all_rows - 3, 3));
  for (const WeightOptions& options : {WeightOptions{WeightFormat::kBf16},
                                       {WeightFormat::kFp8},
                                       {WeightFormat::kFp8, 128},
                                       {WeightFormat::kAffine4},
                                       {WeightFormat::kAffine8},
                                       {WeightFormat::kAffine8, 16, FloatType::kF16},
                                       {WeightFormat::kNvfp4}}) {
    SCOPED_TRACE(options);
    const TestWeights weights = random_weights(kOutputs, kInputs, options);
    const std::unique_ptr<Matrix> matrix = backend().load({.parts = {weights.view}});
    backend().matmul({.x = x, .weights = matrix.get(), .out = out});
    const Floats all = read(out);
    // Outputs are near 1, and each weight may be rounded by 2^-9.
    EXPECT_TRUE(all_close(all.slice(all_rows - 3, 3), product(last_rows, weights.values), 0.01));
    for (const int rows : kRowCounts) {
      if (5 + rows > all_rows) break;
      backend().matmul({.x = x.slice(5, rows), .weights = matrix.get(), .out = out.slice(0, rows)});
      EXPECT_TRUE(same_bits(read(out.slice(0, rows)), all.slice(5, rows))) << rows << " rows";
    }
  }
}

TEST_P(CudaTest, StackedPartsKeepTheirFormats) {
  const std::vector<WeightView> parts = {random_weights(256, 512, {WeightFormat::kAffine4, 32}).view,
                                         random_weights(128, 512, {WeightFormat::kAffine8, 16}).view,
                                         random_weights(128, 512, {WeightFormat::kFp8, 128}).view,
                                         random_weights(3, 512).view};
  size_t apart = 0;
  for (const WeightView& part : parts) {
    const size_t bytes = backend().load({.parts = {part}})->bytes();
    if (part.format != WeightFormat::kBf16) {
      EXPECT_LT(bytes, 1.3 * part.rows * part.cols);
    }
    apart += bytes;
  }
  EXPECT_EQ(backend().load({.parts = parts})->bytes(), apart);
}

TEST_P(CudaTest, RefusesWhatItCannotDo) {
  EXPECT_THROW(open_backend("cuda", {.kv_cache = KvFormat::kF16}), Error);
  EXPECT_THROW(open_backend("cuda", {.kv_cache = KvFormat::kF32}), Error);
  setenv("STRETTO_CUDA_KERNELS", "sm80", 1);
  EXPECT_THROW(open_backend("cuda", {.fp8_activations = true}), Error);
  unsetenv("STRETTO_CUDA_KERNELS");
}

class Fp8ActivationsTest : public BackendTest {
 protected:
  // Rounds each row to FP8, scaled so that its largest magnitude is FP8's.
  static Floats rounded(Floats x) {
    for (int row = 0; row < x.rows; ++row) {
      const std::span values(&x(row, 0), x.cols);
      const float scale = std::max(std::ranges::max(values), -std::ranges::min(values)) / 448;
      for (float& value : values) value = from_e4m3(to_e4m3(std::clamp(value * (1 / scale), -448.0F, 448.0F))) * scale;
    }
    return x;
  }

  Floats multiply(const Matrix& matrix, Rows x) {
    const Rows out = make_rows(x.count, matrix.outputs());
    backend().matmul({.x = x, .weights = &matrix, .out = out});
    return read(out);
  }
};
INSTANTIATE_TEST_SUITE_P(, Fp8ActivationsTest,
                         testing::Values(TestDevice{.name = "cuda_fp8", .options = {.fp8_activations = true}}),
                         testing::PrintToStringParamName());

// Outputs are near 1. The tensor cores truncate to 13 bits within each 128 columns, whereas rounding the rows moves an
// output by about 0.03.
TEST_P(Fp8ActivationsTest, MultipliesTheRoundedRows) {
  for (const int group_size : {0, 128}) {
    for (const int inputs : {43, 128, 704, 9000}) {
      const TestWeights weights = random_weights(131, inputs, {WeightFormat::kFp8, group_size, FloatType::kF32});
      const Rows x = random_rows(19, inputs, operand());
      EXPECT_TRUE(all_close(multiply(*backend().load({.parts = {weights.view}}), x),
                            product(rounded(read(x)), weights.values), 0.002))
          << inputs << " inputs, groups of " << group_size;
    }
  }
}

TEST_P(Fp8ActivationsTest, ARowOfZerosGivesZeros) {
  const auto matrix = backend().load({.parts = {random_weights(70, 256, {WeightFormat::kFp8}).view}});
  EXPECT_TRUE(all_close(multiply(*matrix, upload(Floats(2, 256), operand())), Doubles(2, 70), 0));
}

TEST_P(Fp8ActivationsTest, OtherFormatsKeepTheirRows) {
  const TestWeights weights = random_weights(70, 256);
  const Rows x = random_rows(5, 256, operand());
  EXPECT_TRUE(all_close(multiply(*backend().load({.parts = {weights.view}}), x), product(read(x), weights.values),
                        matmul_tolerance(WeightFormat::kBf16)));
}

TEST_P(Fp8ActivationsTest, EveryTilingGivesTheSameBits) {
  const Rows x = random_rows(brief() ? 140 : 4500, 2240, operand());
  for (const int group_size : {0, 128}) {
    const auto matrix =
        backend().load({.parts = {random_weights(1000, x.width, {WeightFormat::kFp8, group_size}).view}});
    const Floats all = multiply(*matrix, x);
    for (const int rows : kRowCounts) {
      if (5 + rows > x.count) break;
      EXPECT_TRUE(same_bits(multiply(*matrix, x.slice(5, rows)), all.slice(5, rows))) << rows << " rows";
    }
  }
}

// With one choice a row and a weight of 1, an expert is two plain matmuls.
TEST_P(Fp8ActivationsTest, ExpertsHaveTheBitsOfPlainMatmuls) {
  constexpr int kExperts = 3;
  const auto weights = [&](int rows, int cols) { return random_weights(rows, cols, {WeightFormat::kFp8, 128}).view; };
  std::vector<ExpertSource> sources(kExperts);
  for (ExpertSource& source : sources) {
    source = {{{weights(192, 320)}, {weights(192, 320)}, Activation::kSilu}, {{weights(320, 192)}}};
  }
  const auto bank = backend().load(sources);
  for (const int count : {1, 50, 700}) {
    const Rows x = random_rows(count, 320, operand());
    Floats logits(count, kExperts);
    for (int row = 0; row < count; ++row) logits(row, row % kExperts) = 1;
    auto* choices = reinterpret_cast<ExpertChoice*>(allocate(count * sizeof(ExpertChoice)));
    const Rows out = make_rows(count, 320);
    const Rows inner = make_rows(count, 192, operand());
    backend().route({.logits = upload(logits), .top_k = 1, .choices = choices});
    backend().experts({.x = x, .choices = choices, .top_k = 1, .bank = bank.get(), .out = out});
    const Floats mixed = read(out);
    for (int expert = 0; expert < kExperts; ++expert) {
      const auto gate_up = backend().load(sources[expert].gate_up);
      const auto down = backend().load(sources[expert].down);
      backend().matmul({.x = x, .weights = gate_up.get(), .out = inner});
      run_queued();
      const Floats plain = multiply(*down, inner);
      for (int row = expert; row < count; row += kExperts) {
        ASSERT_TRUE(same_bits(mixed.slice(row, 1), plain.slice(row, 1))) << "row " << row << " of " << count;
      }
    }
  }
}

}  // namespace
}  // namespace stretto
