// What only the GPU has: replayed graphs, memory that grows in mid-pass, and matmuls large enough to be split.
#include <numeric>

#include "backend/harness.h"

namespace stretto {
namespace {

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

// The row counts reach every tile width, with the splits apart and together, and several items for a block of threads.
TEST_P(CudaTest, EveryTilingOfASplitKMatmulGivesTheSameBits) {
  const int all_rows = brief() ? 140 : 4500;
  constexpr int kInputs = 2240;
  constexpr int kOutputs = 1000;
  const Rows x = random_rows(all_rows, kInputs, operand());
  const Rows out = make_rows(all_rows, kOutputs);
  const Floats last_rows = read(x.slice(all_rows - 3, 3));
  for (const WeightFormat format : {WeightFormat::kBf16, WeightFormat::kFp8, WeightFormat::kAffine4,
                                    WeightFormat::kAffine8, WeightFormat::kNvfp4}) {
    SCOPED_TRACE(static_cast<int>(format));
    const TestWeights weights = random_weights(kOutputs, kInputs, {.format = format});
    const std::unique_ptr<Matrix> matrix = backend().load({.parts = {weights.view}});
    backend().matmul({.x = x, .weights = matrix.get(), .out = out});
    const Floats all = read(out);
    // Outputs are near 1, and each weight may be rounded by 2^-9.
    EXPECT_TRUE(all_close(all.slice(all_rows - 3, 3), product(last_rows, weights.values), 0.01));
    for (const int rows : {1, 8, 9, 16, 17, 33, 65, 72, 100, 130, 192, 256, 500, 1100, 2048}) {
      if (5 + rows > all_rows) break;
      backend().matmul({.x = x.slice(5, rows), .weights = matrix.get(), .out = out.slice(0, rows)});
      EXPECT_TRUE(same_bits(read(out.slice(0, rows)), all.slice(5, rows))) << rows << " rows";
    }
  }
}

}  // namespace
}  // namespace stretto
