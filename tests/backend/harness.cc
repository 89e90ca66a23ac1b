#include "backend/harness.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <numbers>

#include "backend/cpu/cpu_backend.h"
#include "backend/devices.h"
#include "base/dequantize.h"
#include "base/error.h"
#include "base/floats.h"
#include "base/keyed_random.h"
#include "base/rounding.h"

namespace stretto {
namespace {

constexpr int kTestThreads = 2;

uint32_t encode_float(float value, FloatType type) {
  if (type == FloatType::kF32) return std::bit_cast<uint32_t>(value);
  return type == FloatType::kBf16 ? to_bf16(value) : type == FloatType::kF16 ? to_f16(value) : to_e4m3(value);
}

FloatType dense_type(WeightFormat format) {
  return format == WeightFormat::kBf16  ? FloatType::kBf16
         : format == WeightFormat::kF16 ? FloatType::kF16
                                        : FloatType::kF32;
}

// Makes the planes of one WeightView and keeps their bytes.
class Planes {
 public:
  Planes(int rows, bool overlapping) : rows_(rows), overlapping_(overlapping) {}

  template <class NextCode>
  ByteRows add(int codes_per_row, int code_bytes, NextCode next_code) {
    const size_t step = overlapping_ ? std::min(codes_per_row, 3) : codes_per_row;
    const size_t codes = step * (rows_ - 1) + codes_per_row;
    std::byte* data = planes_.emplace_back(codes * code_bytes + 1).data() + 1;
    for (size_t i = 0; i < codes; ++i) {
      const uint32_t code = next_code();
      std::memcpy(data + i * code_bytes, &code, code_bytes);
    }
    return {data, step * code_bytes};
  }

 private:
  int rows_;
  bool overlapping_;
  std::vector<std::vector<std::byte>> planes_;
};

template <class Expected, class Matches>
testing::AssertionResult compare(const Floats& actual, const Table<Expected>& expected, Matches matches) {
  if (actual.rows != expected.rows || actual.cols != expected.cols) return testing::AssertionFailure() << "other shape";
  size_t misses = 0;
  size_t first = 0;
  for (size_t i = 0; i < actual.values.size(); ++i) {
    if (!matches(actual.values[i], expected.values[i]) && misses++ == 0) first = i;
  }
  if (misses == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << strformat("{} of {}x{} differ; ({}, {}) is {}, not {}", misses, actual.rows,
                                                  actual.cols, first / actual.cols, first % actual.cols,
                                                  actual.values[first], expected.values[first]);
}

}  // namespace

std::vector<TestDevice> test_devices() {
  std::vector<TestDevice> devices;
  for (const std::string& target : cpu_simd_targets()) devices.push_back({"cpu_" + target, target});
  devices.push_back({.name = "cuda"});
  devices.push_back({.name = "cuda_sm80", .force_sm80 = true});
  return devices;
}

std::vector<TestDevice> fp8_kv_devices() {
  return {{.name = "cuda_fp8_kv", .options = {.kv_cache = KvFormat::kFp8}},
          {.name = "cuda_sm80_fp8_kv", .force_sm80 = true, .options = {.kv_cache = KvFormat::kFp8}}};
}

std::ostream& operator<<(std::ostream& stream, const WeightOptions& options) {
  constexpr const char* kFormats[] = {"BF16", "F16", "F32", "affine4", "affine8", "FP8", "NVFP4"};
  constexpr const char* kTypes[] = {"BF16", "F16", "F32", "E4M3"};
  return stream << kFormats[static_cast<int>(options.format)] << " (groups of " << options.group_size << ", "
                << kTypes[static_cast<int>(options.scale_type)] << " scales"
                << (options.zero_points ? ", zero points" : "") << (options.scale_rows > 1 ? ", shared)" : ")");
}

std::vector<WeightOptions> every_weight_format() {
  return {{WeightFormat::kBf16},
          {WeightFormat::kF16},
          {WeightFormat::kF32},
          {WeightFormat::kAffine4, 32, FloatType::kF16},
          {WeightFormat::kAffine4, 64, FloatType::kBf16},
          {WeightFormat::kAffine4, 128, FloatType::kF32},
          {WeightFormat::kAffine8, 32, FloatType::kF32},
          {WeightFormat::kAffine8, 64, FloatType::kBf16},
          {WeightFormat::kAffine8, 128, FloatType::kF16},
          {WeightFormat::kFp8},
          {.format = WeightFormat::kFp8, .scale_type = FloatType::kF32},
          {WeightFormat::kNvfp4},
          {WeightFormat::kFp8, 128, FloatType::kF32},
          {.format = WeightFormat::kFp8, .group_size = 128, .scale_type = FloatType::kF32, .scale_rows = 128},
          {.format = WeightFormat::kAffine4, .group_size = 128, .scale_type = FloatType::kF32, .zero_points = true},
          {WeightFormat::kAffine4, 16, FloatType::kF16},
          {WeightFormat::kAffine8, 16, FloatType::kF16}};
}

float round_to_bf16(float value) { return from_bf16(to_bf16(value)); }

double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kSilu: return x / (1 + std::exp(-x));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::kSigmoid: return 1 / (1 + std::exp(-x));
    default: return x;
  }
}

Doubles product(const Floats& x, const Floats& weights) {
  Doubles out(x.rows, weights.rows);
  for (int output = 0; output < weights.rows; ++output) {
    for (int row = 0; row < x.rows; ++row) {
      double sum = 0;
      for (int col = 0; col < x.cols; ++col) sum += static_cast<double>(x(row, col)) * weights(output, col);
      out(row, output) = sum;
    }
  }
  return out;
}

testing::AssertionResult all_close(const Floats& actual, const Doubles& expected, double absolute, double relative) {
  return compare(actual, expected,
                 [&](float a, double b) { return std::abs(a - b) <= absolute + relative * std::abs(b); });
}

testing::AssertionResult same_bits(const Floats& actual, const Floats& expected) {
  return compare(actual, expected,
                 [](float a, float b) { return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b); });
}

void BackendTest::SetUp() {
  try {
    backend_ = open(kTestThreads);
  } catch (const Error& error) {
    if (!on_gpu() || std::getenv("STRETTO_REQUIRE_CUDA") != nullptr) throw;
    GTEST_SKIP() << error.what();
  }
}

std::unique_ptr<Backend> BackendTest::open(int threads) {
  BackendOptions options = GetParam().options;
  options.threads = threads;
  if (!on_gpu()) return make_cpu_backend(options, GetParam().simd_target);
  struct KernelSwitch {
    explicit KernelSwitch(bool sm80) {
      sm80 ? setenv("STRETTO_CUDA_KERNELS", "sm80", 1) : unsetenv("STRETTO_CUDA_KERNELS");
    }
    ~KernelSwitch() { unsetenv("STRETTO_CUDA_KERNELS"); }
  } const kernel_switch(GetParam().force_sm80);
  return open_backend("cuda", options);
}

bool BackendTest::brief() { return std::getenv("STRETTO_CUDA_RACECHECK") != nullptr; }

// Each is about six standard deviations of the rounding that the back end is allowed.
double BackendTest::matmul_tolerance(WeightFormat format) {
  const bool affine = format == WeightFormat::kAffine4 || format == WeightFormat::kAffine8;
  if (affine && !on_gpu()) return 0.033;                       // Activations in steps of about 2.4 / 127.
  if (format != WeightFormat::kBf16 && on_gpu()) return 0.01;  // Weights in BF16.
  return on_gpu() ? 1e-4 : 2e-5;  // Thousands of F32 additions, which tensor cores truncate.
}

uint64_t BackendTest::next_random() { return mix(mix(++draws_)); }

float BackendTest::uniform(float low, float high) {
  return low + (high - low) * static_cast<float>(next_random() >> 40) * 0x1p-24F;
}

int BackendTest::uniform_int(int count) { return static_cast<int>(next_random() % count); }

Floats BackendTest::random_floats(int rows, int cols, float scale) {
  Floats table(rows, cols);
  for (float& value : table.values) value = scale * (uniform(-1, 1) + uniform(-1, 1) + uniform(-1, 1));
  return table;
}

TestWeights BackendTest::random_weights(int rows, int cols, const WeightOptions& options) {
  const auto planes = std::make_shared<Planes>(rows, options.overlapping_rows);
  WeightView view{
      .format = options.format, .rows = rows, .cols = cols, .scale_type = options.scale_type, .owner = planes};
  const float limit = std::sqrt(3.0F / static_cast<float>(cols));
  const auto floats = [&](int count, FloatType type, float low, float high) {
    return planes->add(count, float_bytes(type), [&] { return encode_float(uniform(low, high), type); });
  };
  const auto any_byte = [&] { return static_cast<uint32_t>(uniform_int(256)); };
  switch (options.format) {
    case WeightFormat::kAffine4:
    case WeightFormat::kAffine8: {
      const bool narrow = options.format == WeightFormat::kAffine4;
      const float step = 2 * limit / (narrow ? 15.0F : 255.0F);
      view.group_size = options.group_size;
      view.values = planes->add(narrow ? cols / 2 : cols, 1, any_byte);
      if (options.zero_points) {
        std::vector<float> scales;
        view.scales = planes->add(cols / view.group_size, sizeof(float), [&] {
          return std::bit_cast<uint32_t>(scales.emplace_back(from_f16(to_f16(uniform(0.8F * step, 1.2F * step)))));
        });
        view.biases = planes->add(cols / view.group_size, sizeof(float), [&, group = 0]() mutable {
          return std::bit_cast<uint32_t>(-scales[group++] * static_cast<float>(6 + uniform_int(4)));
        });
        break;
      }
      view.scales = floats(cols / view.group_size, view.scale_type, 0.8F * step, 1.2F * step);
      view.biases = floats(cols / view.group_size, view.scale_type, -1.2F * limit, -0.8F * limit);
      break;
    }
    case WeightFormat::kFp8:
      view.group_size = options.group_size == 128 ? 128 : cols;
      view.values =
          planes->add(cols, 1, [&] { return static_cast<uint32_t>(uniform_int(127) + 128 * uniform_int(2)); });
      view.scales = floats(ceil_div(cols, view.group_size), view.scale_type, limit / 220, limit / 140);
      for (int row = 0; row < rows && !options.overlapping_rows; ++row) {
        std::memmove(const_cast<std::byte*>(view.scales.row(row)), view.scales.row(row - row % options.scale_rows),
                     view.scales.stride);
      }
      break;
    case WeightFormat::kNvfp4:
      view.group_size = 16;
      view.scale_type = FloatType::kE4m3;
      view.values = planes->add(cols / 2, 1, any_byte);
      view.scales = floats(cols / 16, view.scale_type, 0, 448);
      view.global_scale = limit / 1300;
      break;
    default: view.values = floats(cols, dense_type(options.format), -limit, limit);
  }
  Floats values(rows, cols);
  for (int row = 0; row < rows; ++row) dequantize_row(view, row, std::span(&values(row, 0), cols));
  return {view, std::move(values)};
}

std::byte* BackendTest::allocate(size_t bytes) {
  const std::vector<std::byte> not_a_number(std::max<size_t>(bytes, 1), std::byte{0xFF});
  std::byte* device = buffers_.emplace_back(backend_->allocate(not_a_number.size())).get();
  backend_->upload(not_a_number, device);
  return device;
}

Rows BackendTest::make_rows(int count, int width, Element element) {
  const int stride = (width / 8 + 1) * 8;
  return {allocate(element_bytes(element) * count * stride), count, width, stride, element};
}

Rows BackendTest::upload(const Floats& values, Element element) {
  const Rows rows = make_rows(values.rows, values.cols, element);
  const size_t size = element_bytes(element);
  std::vector<std::byte> bytes(size * rows.count * rows.stride, std::byte{0xFF});
  for (int row = 0; row < rows.count; ++row) {
    for (int col = 0; col < rows.width; ++col) {
      const uint32_t code =
          encode_float(values(row, col), element == Element::kF32 ? FloatType::kF32 : FloatType::kBf16);
      std::memcpy(&bytes[(static_cast<size_t>(row) * rows.stride + col) * size], &code, size);
    }
  }
  backend_->upload(bytes, rows.data);
  return rows;
}

Rows BackendTest::random_rows(int count, int width, Element element, float scale) {
  return upload(random_floats(count, width, scale), element);
}

Floats BackendTest::read(Rows rows) {
  run_queued();
  Floats values(rows.count, rows.width);
  if (values.values.empty()) return values;
  const size_t size = element_bytes(rows.element);
  std::vector<std::byte> bytes(size * (static_cast<size_t>(rows.count - 1) * rows.stride + rows.width));
  backend_->download(rows.data, bytes);
  const FloatType type = rows.element == Element::kF32 ? FloatType::kF32 : FloatType::kBf16;
  for (int row = 0; row < rows.count; ++row) {
    for (int col = 0; col < rows.width; ++col)
      values(row, col) = load_float(type, &bytes[size * row * rows.stride], col);
  }
  return values;
}

}  // namespace stretto
