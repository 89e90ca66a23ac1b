#include "checkpoint/random_weights.h"

#include <limits>
#include <map>
#include <numeric>

#include "base/dequantize.h"
#include "base/error.h"
#include "base/floats.h"
#include "base/keyed_random.h"

namespace stretto {
namespace {

constexpr float kDeviation = 0.02F;
constexpr size_t kRowStride = 16;
constexpr size_t kStartCount = 1 << 14;  // Where a matrix may start in the pool, in rows.

// About N(0, 1), from the sum of four uniform draws.
float normal(uint64_t key) {
  const uint64_t bits = mix(key);
  const uint64_t sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
  return (static_cast<float>(sum) / 0xFFFF - 2) * std::sqrt(3.0F);
}

// How a format stores N(0, kDeviation) with the same scale, and nearly the same bias, in every group.
struct Encoding {
  int group_size = 0;  // 0 where there are no groups within a row.
  FloatType scale_type = FloatType::kBf16;
  float scale = 1;
  float bias = 0;
  float global_scale = 1;
};

Encoding encoding_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::kAffine4: return {.group_size = 64, .scale = 0x1p-7F, .bias = -7.5F * 0x1p-7F};
    case WeightFormat::kAffine8: return {.group_size = 64, .scale = 0x1p-11F, .bias = -127.5F * 0x1p-11F};
    case WeightFormat::kFp8: return {.scale = 0x1p-12F};
    case WeightFormat::kNvfp4: return {.group_size = 16, .scale_type = FloatType::kE4m3, .global_scale = 0x1p-7F};
    default: return {};
  }
}

uint32_t encode(WeightFormat format, float code) {
  switch (format) {
    case WeightFormat::kBf16: return to_bf16(code);
    case WeightFormat::kF16: return to_f16(code);
    case WeightFormat::kF32: return std::bit_cast<uint32_t>(code);
    case WeightFormat::kFp8: return to_e4m3(code);
    case WeightFormat::kNvfp4: return std::signbit(code) << 3 | narrow_magnitude<1, 1>(std::min(6.0F, std::fabs(code)));
    case WeightFormat::kAffine4:
    case WeightFormat::kAffine8: break;
  }
  return static_cast<uint32_t>(std::clamp<float>(code + 0.5F, 0, (1 << value_bits(format)) - 1));
}

// Random values, and one row of scales and biases that every row shares. Pools of one seed agree on the bytes that
// they both have, so a tensor does not depend on what was asked for before it.
struct Pool {
  Pool(WeightFormat format, uint64_t seed, size_t words) : values(words) {
    const Encoding encoding = encoding_of(format);
    const int bits = value_bits(format);
    uint64_t key = mix(seed);
    for (uint32_t& word : values) {
      for (int shift = 0; shift < 32; shift += bits) {
        const float weight = normal(key++) * kDeviation;
        word |= encode(format, (weight - encoding.bias) / (encoding.scale * encoding.global_scale)) << shift;
      }
    }
    if (!is_quantized(format)) return;
    const bool one_byte = encoding.scale_type == FloatType::kE4m3;
    scales.assign(words / 4, one_byte ? to_e4m3(encoding.scale) * 0x101 : to_bf16(encoding.scale));
    if (encoding.bias == 0) return;
    // Neighbouring groups differ in the last bit. A back end may drop biases that are one multiple of their scales, and
    // would then read fewer bytes for these weights than for trained ones.
    for (size_t group = 0; group < words / 4; ++group) biases.push_back(to_bf16(encoding.bias) + (group + 1) % 3 - 1);
  }

  std::vector<uint32_t> values;
  std::vector<uint16_t> scales;
  std::vector<uint16_t> biases;
};

class RandomWeights final : public Weights {
 public:
  RandomWeights(WeightFormat format, uint64_t seed) : format_(format), seed_(seed) {}

  bool has(std::string_view /*tensor*/) const override { return false; }
  bool has_prefix(std::string_view /*prefix*/) const override { return false; }

  WeightView matrix(const std::string& module, int rows, int cols) override {
    const int group_size = encoding_of(format_).group_size;
    const WeightFormat format = group_size == 0 || cols % group_size == 0 ? format_ : WeightFormat::kBf16;
    const size_t bytes = (kStartCount + rows) * kRowStride + static_cast<size_t>(cols) * value_bits(format) / 8;
    const size_t words = bytes / sizeof(uint32_t) + 1;
    std::shared_ptr<const Pool>& pool = pools_[format];
    if (!pool || pool->values.size() < words) pool = std::make_shared<const Pool>(format, seed_, words + words / 4);

    const auto* values = reinterpret_cast<const std::byte*>(pool->values.data());
    WeightView view{format, rows, cols, {values + key_of(module) % kStartCount * kRowStride, kRowStride}};
    view.owner = pool;
    if (is_quantized(format)) {
      view.group_size = group_size == 0 ? cols : group_size;
      view.scale_type = encoding_of(format).scale_type;
      view.scales.data = reinterpret_cast<const std::byte*>(pool->scales.data());
      view.biases.data = reinterpret_cast<const std::byte*>(pool->biases.data());
      view.global_scale = encoding_of(format).global_scale;
    }
    return view;
  }

  WeightView stack(const std::string& module, int count, int rows, int cols) override {
    if (int64_t{count} * rows > std::numeric_limits<int>::max()) fail("{} has too many rows", module);
    return matrix(module, count * rows, cols);
  }

  std::vector<float> floats(const std::string& tensor, const std::vector<int64_t>& shape) override {
    std::vector<float> values(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
    uint64_t key = key_of(tensor);
    for (float& value : values) value = 1 + normal(key++) * kDeviation;
    return values;
  }

  std::vector<int64_t> integers(const std::string& /*tensor*/, int64_t size) override {
    std::vector<int64_t> values(size);
    std::iota(values.begin(), values.end(), 0);
    return values;
  }

  void release_pages() override {}
  void skip(const std::function<bool(std::string_view tensor)>& /*unused*/) override {}
  void check_all_used() const override {}

 private:
  uint64_t key_of(std::string_view name) const {
    return std::accumulate(name.begin(), name.end(), mix(seed_),
                           [](uint64_t key, unsigned char letter) { return mix(key + letter); });
  }

  WeightFormat format_;
  uint64_t seed_;
  std::map<WeightFormat, std::shared_ptr<const Pool>> pools_;
};

}  // namespace

std::unique_ptr<Weights> make_random_weights(WeightFormat format, uint64_t seed) {
  return std::make_unique<RandomWeights>(format, seed);
}

}  // namespace stretto
