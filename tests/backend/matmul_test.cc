#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/harness.h"

namespace stretto {
namespace {

// The stack of some matrices' values.
Floats stack(std::initializer_list<const TestWeights*> parts) {
  Floats all;
  for (const TestWeights* part : parts) {
    all.rows += part->values.rows;
    all.cols = part->values.cols;
    all.values.insert(all.values.end(), part->values.values.begin(), part->values.values.end());
  }
  return all;
}

class MatmulTest : public BackendTest {
 protected:
  std::unique_ptr<Matrix> load(const TestWeights& weights) { return backend().load(MatrixSource{{weights.view}}); }

  Floats multiply(const Matrix& matrix, Rows x, Element element = Element::kF32) {
    const Rows out = make_rows(x.count, matrix.outputs(), element);
    backend().matmul({.x = x, .weights = &matrix, .out = out});
    return read(out);
  }

  void expect_matmul(int rows, int outputs, int inputs, const WeightOptions& options) {
    SCOPED_TRACE(testing::Message() << rows << " rows, " << outputs << "x" << inputs << " " << options);
    const TestWeights weights = random_weights(outputs, inputs, options);
    const Rows x = random_rows(rows, inputs, operand());
    EXPECT_TRUE(
        all_close(multiply(*load(weights), x), product(read(x), weights.values), matmul_tolerance(options.format)));
  }
};
STRETTO_ON_EVERY_BACKEND(MatmulTest);

TEST_P(MatmulTest, TakesAnyShapeOfFloats) {
  for (const WeightFormat format : {WeightFormat::kBf16, WeightFormat::kF16, WeightFormat::kF32}) {
    expect_matmul(1, 1, 1, {format});
    expect_matmul(3, 4, 576, {format});
    expect_matmul(5, 130, 4, {format});
    expect_matmul(13, 72, 4304, {format});
    expect_matmul(2, 4304, 72, {format});
    expect_matmul(200, 65, 43, {format});
  }
}

TEST_P(MatmulTest, ReadsEveryFormat) {
  for (WeightOptions options : every_weight_format()) {
    expect_matmul(1, 200, 1152, options);
    expect_matmul(19, 4, 128, options);
    options.overlapping_rows = true;
    expect_matmul(7, 131, 384, options);
  }
  expect_matmul(9, 70, 96, {WeightFormat::kAffine4, 32});
  expect_matmul(9, 70, 576, {WeightFormat::kAffine8, 64});
  expect_matmul(9, 70, 48, {WeightFormat::kNvfp4});
  expect_matmul(9, 70, 72, {WeightFormat::kFp8});
  expect_matmul(9, 70, 704, {WeightFormat::kFp8, 128});
  expect_matmul(9, 70, 48, {WeightFormat::kAffine8, 16});
}

// Activations that 8 bits hold exactly leave the CPU's integer matmuls no excuse.
TEST_P(MatmulTest, IsExactOnActivationsOfEightBits) {
  if (on_gpu()) GTEST_SKIP() << "only the CPU quantizes activations";
  Floats x(14, 384);
  for (size_t i = 0; i < x.values.size(); ++i) {
    const int code = i % 16 == 5 ? 127 : uniform_int(255) - 127;
    x.values[i] = std::ldexp(static_cast<float>(code), -6 - static_cast<int>(i / 64 % 5));
  }
  for (const WeightOptions& options : every_weight_format()) {
    const TestWeights weights = random_weights(70, 384, options);
    EXPECT_TRUE(all_close(multiply(*load(weights), upload(x)), product(x, weights.values),
                          matmul_tolerance(WeightFormat::kF32)))
        << options;
  }
}

// Integer instructions saturate or wrap when the largest codes meet the largest activations.
TEST_P(MatmulTest, SumsTheLargestCodes) {
  constexpr int kInputs = 256;
  Floats ones(2, kInputs);
  for (int i = 0; i < 2 * kInputs; ++i) ones.values[i] = i < kInputs ? 1 : -1;
  const std::vector<std::byte> codes(kInputs, std::byte{0xFF});
  const std::vector<std::byte> zeros(kInputs);
  const float scales[] = {1, 1};
  for (const WeightFormat format : {WeightFormat::kAffine4, WeightFormat::kAffine8}) {
    for (const bool full : {true, false}) {
      const WeightView view{format,
                            1,
                            kInputs,
                            {full ? codes.data() : zeros.data()},
                            128,
                            FloatType::kF32,
                            {reinterpret_cast<const std::byte*>(scales)},
                            {zeros.data()}};
      Doubles expected(2, 1);
      expected(0, 0) = full ? kInputs * (format == WeightFormat::kAffine4 ? 15 : 255) : 0;
      expected(1, 0) = -expected(0, 0);
      EXPECT_TRUE(
          all_close(multiply(*backend().load(MatrixSource{{view}}), upload(ones, operand())), expected, 0, 1e-6));
    }
  }
}

TEST_P(MatmulTest, RunsFullSizeOnTheGpu) {
  if (!on_gpu()) GTEST_SKIP() << "too slow for the CPU";
  const int size = brief() ? 2048 : 4096;
  const Rows x = random_rows(300, size, operand());
  for (const WeightFormat format : {WeightFormat::kBf16, WeightFormat::kFp8, WeightFormat::kAffine4}) {
    const TestWeights weights = random_weights(size, size, {.format = format, .overlapping_rows = true});
    const auto matrix = load(weights);
    const Floats all = multiply(*matrix, x);
    for (const int row : {0, 31, 299}) {
      EXPECT_TRUE(
          all_close(all.slice(row, 1), product(read(x.slice(row, 1)), weights.values), matmul_tolerance(format)));
    }
    for (const int rows : {1, 8, 32}) EXPECT_TRUE(same_bits(multiply(*matrix, x.slice(0, rows)), all.slice(0, rows)));
  }
}

TEST_P(MatmulTest, StacksPartsOfMixedFormats) {
  const TestWeights q = random_weights(72, 128, {WeightFormat::kAffine4});
  const TestWeights k = random_weights(5, 128, {WeightFormat::kBf16});
  const TestWeights v = random_weights(130, 128, {WeightFormat::kAffine8, 32});
  const TestWeights z = random_weights(16, 128, {WeightFormat::kFp8});
  const auto matrix = backend().load(MatrixSource{{q.view, k.view, v.view, z.view}});
  const Rows x = random_rows(9, 128, operand());
  EXPECT_TRUE(all_close(multiply(*matrix, x), product(read(x), stack({&q, &k, &v, &z})),
                        matmul_tolerance(WeightFormat::kAffine4)));
}

TEST_P(MatmulTest, GatesWithEachActivation) {
  const Rows x = random_rows(14, 192, operand());
  for (const auto& [activation, gate_format, up_format] :
       {std::tuple{Activation::kSilu, WeightFormat::kBf16, WeightFormat::kBf16},
        {Activation::kGeluTanh, WeightFormat::kBf16, WeightFormat::kBf16},
        {Activation::kSigmoid, WeightFormat::kF16, WeightFormat::kF16},
        {Activation::kIdentity, WeightFormat::kFp8, WeightFormat::kFp8},
        {Activation::kGeluTanh, WeightFormat::kNvfp4, WeightFormat::kNvfp4},
        {Activation::kSilu, WeightFormat::kAffine8, WeightFormat::kAffine4}}) {
    const TestWeights gate = random_weights(100, 192, {gate_format});
    const TestWeights up = random_weights(100, 192, {up_format});
    const auto matrix =
        backend().load(MatrixSource{{up.view.row_range(0, 24), up.view.row_range(24, 76)}, {gate.view}, activation});
    const Doubles gates = product(read(x), gate.values);
    Doubles expected = product(read(x), up.values);
    for (size_t i = 0; i < gates.values.size(); ++i) expected.values[i] *= activate(activation, gates.values[i]);
    // Each factor's error is multiplied by the other factor, which is rarely above 3.
    EXPECT_TRUE(all_close(multiply(*matrix, x), expected, 3 * matmul_tolerance(up_format))) << WeightOptions{up_format};
  }
}

TEST_P(MatmulTest, ScalesAndAccumulatesWithinItsColumns) {
  const TestWeights weights = random_weights(70, 96);
  const auto matrix = load(weights);
  const Rows x = random_rows(6, 120, operand()).columns(8, 96);
  const Rows wide = random_rows(7, 90);
  const Floats before = read(wide);
  const Doubles products = product(read(x), weights.values);
  backend().matmul(
      {.x = x, .weights = matrix.get(), .out = wide.slice(0, 6).columns(8, 70), .accumulate = true, .scale = -0.5F});
  backend().matmul({.x = x.slice(0, 0), .weights = matrix.get(), .out = wide.slice(6, 0).columns(8, 70)});

  Doubles expected(7, 90);
  std::ranges::copy(before.values, expected.values.begin());
  for (int row = 0; row < 6; ++row) {
    for (int col = 0; col < 70; ++col) expected(row, 8 + col) -= 0.5 * products(row, col);
  }
  EXPECT_TRUE(all_close(read(wide), expected, matmul_tolerance(WeightFormat::kBf16)));
}

TEST_P(MatmulTest, WritesOperands) {
  const auto matrix = load(random_weights(70, 96));
  const Rows x = random_rows(5, 96, operand());
  EXPECT_TRUE(same_bits(multiply(*matrix, x, operand()), read(upload(multiply(*matrix, x), operand()))));
}

TEST_P(MatmulTest, RowsDoNotDependOnTheirNumber) {
  std::vector<int> counts(33);
  std::iota(counts.begin(), counts.end(), 1);
  counts.push_back(64);
  const Rows x = random_rows(300, 640, operand());
  for (const WeightOptions& options : every_weight_format()) {
    const WeightView weights = random_weights(200, 640, options).view;
    const auto matrix =
        backend().load(MatrixSource{{weights.row_range(0, 100)}, {weights.row_range(100, 100)}, Activation::kSilu});
    const Floats all = multiply(*matrix, x);
    for (const int count : counts) {
      ASSERT_TRUE(same_bits(multiply(*matrix, x.slice(3 * count, count)), all.slice(3 * count, count)))
          << count << " rows, " << options;
    }
  }
}

TEST_P(MatmulTest, RowsDoNotDependOnThreads) {
  if (on_gpu()) GTEST_SKIP() << "only the CPU has threads";
  const auto matrix = load(random_weights(1000, 300));
  const Rows x = random_rows(40, 300, operand());
  const Floats expected = multiply(*matrix, x);
  for (const int threads : {1, 3, 7}) {
    const Rows out = make_rows(40, 1000);
    open(threads)->matmul({.x = x, .weights = matrix.get(), .out = out});
    EXPECT_TRUE(same_bits(read(out), expected)) << threads << " threads";
  }
}

TEST_P(MatmulTest, EmbedsFromEveryFormat) {
  const std::vector<Token> tokens = {0, 149, kNoToken, 63, 64, 17, 17, 100};
  for (const WeightOptions& options : every_weight_format()) {
    const TestWeights table = random_weights(150, options.format == WeightFormat::kBf16 ? 72 : 384, options);
    const auto matrix = load(table);
    const Rows out = random_rows(8, table.values.cols);
    const Floats before = read(out);
    backend().embed(*matrix, backend().upload_input<Token>(tokens), 8, out);

    Doubles expected(out.count, out.width);
    for (int row = 0; row < out.count; ++row) {
      for (int col = 0; col < out.width; ++col) {
        expected(row, col) = tokens[row] == kNoToken ? before(row, col) : 8 * table.values(tokens[row], col);
      }
    }
    // Values are below 2. The GPU may round each to BF16, by up to 2^-8.
    const bool exact = !on_gpu() || options.format == WeightFormat::kBf16;
    EXPECT_TRUE(all_close(read(out), expected, exact ? 1e-6 : 0x1p-7)) << options;
  }
}

TEST_P(MatmulTest, EmbedsTokensThatWerePickedOnTheDevice) {
  const TestWeights table = random_weights(150, 128);
  const auto matrix = load(table);
  const Rows hidden = upload(table.values.slice(90, 2), operand());  // A row's best match is itself.
  const Rows out = make_rows(3, 128);
  const ScoreRequest requests[2];
  const std::vector<Token> tokens = {picked_token(4), 92, picked_token(3)};
  backend().score({.hidden = hidden, .head = matrix.get(), .requests = requests, .first_score = 3});
  backend().embed(*matrix, backend().upload_input<Token>(tokens), 1, out);
  const Floats rows = read(out);
  EXPECT_TRUE(same_bits(rows.slice(0, 2), table.values.slice(91, 2)));
  EXPECT_TRUE(same_bits(rows.slice(2, 1), table.values.slice(90, 1)));
}

}  // namespace
}  // namespace stretto
