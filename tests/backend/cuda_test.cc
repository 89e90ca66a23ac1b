// What only the GPU has: replayed graphs, memory that grows in mid-pass, matmuls large enough to be split, and FP8
// activations.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "backend/devices.h"
#include "backend/harness.h"
#include "base/dequantize.h"
#include "base/floats.h"
#include "stretto/error.h"

namespace stretto {
namespace {

// These reach every tile width, with the splits apart and together, and several items for a block of threads.
constexpr int kRowCounts[] = {1,   8,   9,   16,  17,  33,  65,   72,   80,   100,  130,  160,  192,  200,
                              256, 300, 440, 500, 670, 750, 1100, 1400, 1800, 2048, 2300, 2680, 3500, 4090};

// With many outputs a matrix has one split. These rows leave a wave of its items partly empty, which stream-K evens
// out. The last are enough for clusters too.
constexpr int kStreamedOutputs = 9100;
constexpr int kStreamedRows[] = {257, 330, 385, 449, 640, 1100};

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
                                       {.format = WeightFormat::kFp8, .group_size = 128, .scale_rows = 128},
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

// The matrix has a tile of weights for each SM of an H100, so the rows go in one tile of the least width that holds
// them.
TEST_P(CudaTest, EveryTileWidthGivesTheSameBits) {
  const Rows x = random_rows(brief() ? 88 : 256, 320, operand());
  const Rows out = make_rows(x.count, 132 * 128);
  for (const WeightFormat format : {WeightFormat::kBf16, WeightFormat::kFp8, WeightFormat::kAffine4}) {
    const auto matrix = backend().load(
        {.parts = {random_weights(out.width, x.width, {.format = format, .overlapping_rows = true}).view}});
    backend().matmul({.x = x, .weights = matrix.get(), .out = out});
    const Floats all = read(out);
    for (int rows = 8; rows < x.count; rows += 8) {
      const int first = x.count - rows;
      backend().matmul({.x = x.slice(first, rows), .weights = matrix.get(), .out = out.slice(0, rows)});
      EXPECT_TRUE(same_bits(read(out.slice(0, rows)), all.slice(first, rows)))
          << rows << " rows, format " << static_cast<int>(format);
    }
  }
}

TEST_P(CudaTest, StreamKGivesTheBitsOfWholeItems) {
  const Rows x = random_rows(brief() ? 330 : 1100, 4136, operand());
  const Rows out = make_rows(x.count, kStreamedOutputs);
  for (const WeightFormat format : {WeightFormat::kBf16, WeightFormat::kFp8, WeightFormat::kAffine4}) {
    const Rows inputs = x.columns(0, format == WeightFormat::kAffine4 ? 4032 : x.width);
    const auto matrix = backend().load(
        {.parts = {random_weights(out.width, inputs.width, {.format = format, .overlapping_rows = true}).view}});
    for (int first = 0; first < x.count; first += 32) {
      const int count = std::min(32, x.count - first);
      backend().matmul({.x = inputs.slice(first, count), .weights = matrix.get(), .out = out.slice(first, count)});
    }
    const Floats narrow = read(out);
    for (const int rows : kStreamedRows) {
      if (rows > x.count) break;
      const Rows wide = make_rows(rows, out.width);
      backend().matmul({.x = inputs.slice(0, rows), .weights = matrix.get(), .out = wide});
      EXPECT_TRUE(same_bits(read(wide), narrow.slice(0, rows))) << rows << " rows, format " << static_cast<int>(format);
    }
  }
}

constexpr WeightOptions kAwq{
    .format = WeightFormat::kAffine4, .group_size = 128, .scale_type = FloatType::kF32, .zero_points = true};
constexpr WeightOptions kBlockFp8{
    .format = WeightFormat::kFp8, .group_size = 128, .scale_type = FloatType::kF32, .scale_rows = 128};

// No weight is rounded, so these formats are as exact as BF16. Some groups have a scale of 0, and some a far smaller
// one than their neighbours.
TEST_P(CudaTest, BlockFp8AndAwqAreExactInEveryTiling) {
  const int all_rows = brief() ? 140 : 1200;
  const Rows x = random_rows(all_rows, 2304, operand());
  const Rows out = make_rows(all_rows, 392);
  for (const WeightOptions& options : {kAwq, kBlockFp8}) {
    SCOPED_TRACE(options);
    auto [view, values] = random_weights(out.width, x.width, options);
    for (int row = 0; row < view.rows; ++row) {
      for (const auto& [group, factor] : {std::pair{row / 128, 0.0F}, {7, 0.25F}, {17, row < 128 ? 0.0F : 1.0F}}) {
        for (const ByteRows& plane : {view.scales, view.biases}) {
          if (plane.data == nullptr) continue;
          const float value = factor * load_float(FloatType::kF32, plane.row(row), group);
          std::memcpy(const_cast<std::byte*>(plane.row(row)) + group * sizeof(float), &value, sizeof(float));
        }
      }
      dequantize_row(view, row, std::span(&values(row, 0), view.cols));
    }
    const std::unique_ptr<Matrix> matrix = backend().load({.parts = {view}});
    EXPECT_LT(matrix->bytes(), (options.zero_points ? 0.57 : 1.02) * 512 * view.cols);
    backend().matmul({.x = x, .weights = matrix.get(), .out = out});
    const Floats all = read(out);
    EXPECT_TRUE(
        all_close(all.slice(0, 3), product(read(x.slice(0, 3)), values), matmul_tolerance(WeightFormat::kBf16)));
    for (const int rows : kRowCounts) {
      if (5 + rows > all_rows) break;
      backend().matmul({.x = x.slice(5, rows), .weights = matrix.get(), .out = out.slice(0, rows)});
      EXPECT_TRUE(same_bits(read(out.slice(0, rows)), all.slice(5, rows))) << rows << " rows";
    }
  }
}

// With few rows the matmul does the norm before it, unless that would overwrite what other blocks still read.
TEST_P(CudaTest, ANormAndItsMatmulHaveTheSameBitsForAnyRows) {
  constexpr int kRows = 40;
  for (const auto& [width, outputs] :
       {std::pair{36, 36}, {1024, 1024}, {2816, 130}, {4096, 4096}, {4200, 70}, {256, 40000}}) {
    const auto matrix = backend().load(
        {.parts = {random_weights(outputs, width, {.format = WeightFormat::kFp8, .overlapping_rows = true}).view}});
    const Floats values = random_floats(kRows, width);
    const Rows weight = width == 1024 ? Rows{} : random_rows(1, width);
    for (const bool in_place : {false, true}) {
      if (in_place && outputs != width) continue;
      const auto run = [&](int rows) {
        const Rows x = upload(values.slice(0, rows));
        const Rows normed = make_rows(rows, x.width, operand());
        const Rows out = in_place ? x : make_rows(rows, matrix->outputs());
        backend().norm({.x = x, .weight = weight, .epsilon = 1e-6F, .out = normed, .scale = 0.7F});
        backend().matmul({.x = normed, .weights = matrix.get(), .out = out, .accumulate = in_place});
        return std::pair{read(normed), read(out)};
      };
      const auto [all_normed, all_out] = run(kRows);
      for (const int rows : {1, 2, 3, 4, 8}) {
        const auto [normed, out] = run(rows);
        EXPECT_TRUE(same_bits(normed, all_normed.slice(0, rows))) << rows << " rows of " << width;
        EXPECT_TRUE(same_bits(out, all_out.slice(0, rows))) << rows << " rows of " << width;
      }
    }
  }
}

// Gated outputs in BF16 are transposed on their way to memory, where their number is even.
TEST_P(CudaTest, GatedOperandsAreTheRoundedF32Results) {
  const Rows x = random_rows(300, 1088, operand());
  for (const int outputs : {70, 71, 8500}) {
    const WeightView weights = random_weights(2 * outputs, x.width, {.overlapping_rows = true}).view;
    const auto matrix =
        backend().load({{weights.row_range(0, outputs)}, {weights.row_range(outputs, outputs)}, Activation::kSilu});
    for (const int rows : {1, 13, 70, 300}) {
      const Rows wide = make_rows(rows, outputs);
      const Rows narrow = make_rows(rows, outputs, operand());
      for (const Rows& out : {wide, narrow})
        backend().matmul({.x = x.slice(0, rows), .weights = matrix.get(), .out = out});
      Floats expected = read(wide);
      for (float& value : expected.values) value = round_to_bf16(value);
      EXPECT_TRUE(same_bits(read(narrow), expected)) << rows << " rows, " << outputs << " outputs";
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

// As for the other kernels, the rows go in one tile of the least width that holds them.
TEST_P(Fp8ActivationsTest, EveryTileWidthGivesTheSameBits) {
  const Rows x = random_rows(brief() ? 104 : 256, 320, operand());
  for (const int group_size : {0, 128}) {
    const WeightOptions options{.format = WeightFormat::kFp8, .group_size = group_size, .overlapping_rows = true};
    const auto matrix = backend().load({.parts = {random_weights(132 * 128, x.width, options).view}});
    const Floats all = multiply(*matrix, x);
    for (int rows = 8; rows < x.count; rows += 8) {
      const int first = x.count - rows;
      EXPECT_TRUE(same_bits(multiply(*matrix, x.slice(first, rows)), all.slice(first, rows))) << rows << " rows";
    }
  }
}

TEST_P(Fp8ActivationsTest, StreamKGivesTheBitsOfWholeItems) {
  const Rows x = random_rows(brief() ? 330 : 1100, 8256, operand());
  const auto matrix = backend().load(
      {.parts = {
           random_weights(kStreamedOutputs, x.width, {.format = WeightFormat::kFp8, .overlapping_rows = true}).view}});
  for (const int rows : kStreamedRows) {
    if (rows > x.count) break;
    const Floats wide = multiply(*matrix, x.slice(0, rows));
    for (int first = 0; first + 32 <= rows; first += 96) {
      EXPECT_TRUE(same_bits(multiply(*matrix, x.slice(first, 32)), wide.slice(first, 32))) << rows << " rows";
    }
  }
}

// A norm and the rounding share a launch, unless another op comes between them.
TEST_P(Fp8ActivationsTest, RoundingWithinANormChangesNoBit) {
  for (const int width : {36, 1024, 2816, 4096}) {
    const auto matrix = backend().load({.parts = {random_weights(70, width, {WeightFormat::kFp8}).view}});
    const Rows out = make_rows(9, 70);
    Norm norm{.x = random_rows(9, width), .weight = random_rows(1, width), .out = make_rows(9, width, operand())};
    backend().norm(norm);
    const Floats normed = read(norm.out);
    const Floats apart = multiply(*matrix, norm.out);
    norm.out = make_rows(9, width, operand());
    backend().norm(norm);
    backend().matmul({.x = norm.out, .weights = matrix.get(), .out = out});
    EXPECT_TRUE(same_bits(read(out), apart)) << width << " columns";
    EXPECT_TRUE(same_bits(read(norm.out), normed)) << width << " columns";
  }
}

// With one choice a row and a weight of 1, an expert is two plain matmuls, with its result rounded to BF16.
TEST_P(Fp8ActivationsTest, ExpertsHaveTheBitsOfPlainMatmuls) {
  constexpr int kExperts = 3;
  const auto weights = [&](int rows, int cols) { return random_weights(rows, cols, {WeightFormat::kFp8, 128}).view; };
  std::vector<ExpertSource> sources(kExperts);
  for (ExpertSource& source : sources) {
    source = {{{weights(192, 320)}, {weights(192, 320)}, Activation::kSilu}, {{weights(320, 192)}}};
  }
  const auto bank = backend().load(sources);
  const auto shared_gate_up = backend().load(sources[0].gate_up);
  const auto shared_down = backend().load(sources[0].down);
  for (const int count : {1, 50, 700}) {
    const Rows x = random_rows(count, 320, operand());
    Floats logits(count, kExperts);
    for (int row = 0; row < count; ++row) logits(row, row % kExperts) = 1;
    auto* choices = reinterpret_cast<ExpertChoice*>(allocate(count * sizeof(ExpertChoice)));
    const Rows out = make_rows(count, 320);
    const Rows inner = make_rows(count, 192, operand());
    const Matmul shared[] = {{.x = random_rows(count, 320, operand()), .weights = shared_gate_up.get(), .out = inner},
                             {.x = inner, .weights = shared_down.get(), .out = make_rows(count, 320)}};
    backend().route({.logits = upload(logits), .top_k = 1, .choices = choices});
    for (const Matmul& matmul : shared) backend().matmul(matmul);
    backend().experts({.x = x, .choices = choices, .top_k = 1, .bank = bank.get(), .out = out});
    const Floats mixed = read(out);
    backend().matmul(shared[0]);
    const Floats among_experts = read(shared[1].out);
    ASSERT_TRUE(same_bits(among_experts, multiply(*shared_down, inner))) << count << " rows";
    for (int expert = 0; expert < kExperts; ++expert) {
      const auto gate_up = backend().load(sources[expert].gate_up);
      const auto down = backend().load(sources[expert].down);
      backend().matmul({.x = x, .weights = gate_up.get(), .out = inner});
      run_queued();
      Floats plain = multiply(*down, inner);
      for (float& value : plain.values) value = round_to_bf16(value);
      for (int row = expert; row < count; row += kExperts) {
        ASSERT_TRUE(same_bits(mixed.slice(row, 1), plain.slice(row, 1))) << "row " << row << " of " << count;
      }
    }
  }
}

}  // namespace
}  // namespace stretto
