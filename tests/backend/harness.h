// A fixture that runs a test on every back end:
//
//   using NormTest = BackendTest;
//   STRETTO_ON_EVERY_BACKEND(NormTest);
//   TEST_P(NormTest, ScalesToUnitLength) { ... }
//
// --gtest_filter='*/cuda*' picks the GPU, '*/cuda_sm80' its portable kernels, and '*/cpu_*' the CPU.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/options.h"

namespace stretto {

struct TestDevice {
  std::string name;
  std::string simd_target;  // Empty for a GPU.
  bool force_sm80 = false;
  BackendOptions options;

  friend std::ostream& operator<<(std::ostream& stream, const TestDevice& device) { return stream << device.name; }
};

std::vector<TestDevice> test_devices();

// The GPU's two kernel sets with an FP8 KV cache.
std::vector<TestDevice> fp8_kv_devices();

#define STRETTO_ON_EVERY_BACKEND(suite) \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(test_devices()), testing::PrintToStringParamName())

// Row-major numbers on the host.
template <class T>
struct Table {
  int rows = 0;
  int cols = 0;
  std::vector<T> values;

  Table() = default;
  Table(int row_count, int col_count)
      : rows(row_count), cols(col_count), values(static_cast<size_t>(row_count) * col_count) {}

  T& operator()(int row, int col) { return values[static_cast<size_t>(row) * cols + col]; }
  T operator()(int row, int col) const { return values[static_cast<size_t>(row) * cols + col]; }
  Table slice(int first, int count) const {
    Table part(count, cols);
    std::copy_n(values.begin() + static_cast<ptrdiff_t>(first) * cols, part.values.size(), part.values.begin());
    return part;
  }
};
using Floats = Table<float>;
using Doubles = Table<double>;

struct WeightOptions {
  WeightFormat format = WeightFormat::kBf16;
  int group_size = 64;                      // Of the affine formats. With FP8, 128 is block FP8.
  FloatType scale_type = FloatType::kBf16;  // Of the affine formats and FP8.
  bool overlapping_rows = false;
  bool zero_points = false;  // Whether each bias is a whole number of steps, as in AWQ and GPTQ; needs F32 scales.
  int scale_rows = 1;        // Of FP8: this many rows share their scales.
};

std::ostream& operator<<(std::ostream& stream, const WeightOptions& options);

// Each format, group size and scale type at least once.
std::vector<WeightOptions> every_weight_format();

// A view that owns its bytes, and the values that they stand for.
struct TestWeights {
  WeightView view;
  Floats values;
};

float round_to_bf16(float value);
double activate(Activation activation, double x);

// x . weights^T.
Doubles product(const Floats& x, const Floats& weights);

// Every |actual - expected| is at most absolute + relative * |expected|. A NaN fails.
testing::AssertionResult all_close(const Floats& actual, const Doubles& expected, double absolute, double relative = 0);
testing::AssertionResult same_bits(const Floats& actual, const Floats& expected);

class BackendTest : public testing::TestWithParam<TestDevice> {
 protected:
  void SetUp() override;

  Backend& backend() { return *backend_; }
  std::span<const Score> run_queued() {
    backend_->submit();
    return backend_->wait();
  }
  Element operand() const { return backend_->properties().operand; }
  static bool on_gpu() { return GetParam().simd_target.empty(); }

  // Whether the longest GPU tests cut their sizes and loops, as they must under racecheck, which tracks every byte.
  static bool brief();

  // How far a matmul of random_floats and random_weights may lie from the exact one.
  static double matmul_tolerance(WeightFormat format);

  // Another back end like this one. On the CPU it can use this one's memory and matrices.
  static std::unique_ptr<Backend> open(int threads);

  // The same sequence in every run.
  float uniform(float low, float high);
  int uniform_int(int count);                                 // In [0, count).
  Floats random_floats(int rows, int cols, float scale = 1);  // Bell-shaped, with `scale` as the standard deviation.

  // Of magnitude near cols^-1/2, so that matmuls with random_floats are near 1. The planes lie at odd addresses.
  TestWeights random_weights(int rows, int cols, const WeightOptions& options = {});

  // Device memory that lives as long as the test. As with Backend::allocate, call these before an op, not between it
  // and its `finish`. Rows are padded to a stride that is a multiple of 8; whatever is not given holds NaN.
  std::byte* allocate(size_t bytes);
  Rows make_rows(int count, int width, Element element = Element::kF32);
  Rows upload(const Floats& values, Element element = Element::kF32);
  Rows random_rows(int count, int width, Element element = Element::kF32, float scale = 1);
  template <class T>
  DeviceSpan<const T> upload(const std::vector<T>& values) {
    const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
    std::byte* device = allocate(bytes.size());
    backend_->upload(bytes, device);
    return {reinterpret_cast<const T*>(device), static_cast<int>(values.size())};
  }

  // Finishes the ops so far and downloads. Reading an input gives the values, rounded, that the op sees.
  Floats read(Rows rows);

 private:
  uint64_t next_random();

  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
  uint64_t draws_ = 0;
};

}  // namespace stretto
