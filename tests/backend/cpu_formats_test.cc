// The formats of weights and of the KV cache that the CPU has paths of its own for.
#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/harness.h"
#include "base/dequantize.h"
#include "base/floats.h"

namespace stretto {
namespace {

std::vector<TestDevice> cpu_devices() {
  std::vector<TestDevice> devices = test_devices();
  std::erase_if(devices, [](const TestDevice& device) { return device.simd_target.empty(); });
  return devices;
}

ByteRows bytes_of(const Floats& table) {
  return {reinterpret_cast<const std::byte*>(table.values.data()), sizeof(float) * table.cols};
}

class CpuFormatsTest : public BackendTest {
 protected:
  Floats multiply(const Matrix& matrix, Rows x) {
    const Rows out = make_rows(x.count, matrix.outputs());
    backend().matmul({.x = x, .weights = &matrix, .out = out});
    return read(out);
  }

  // Matmuls of every tile height agree with the exact one and with each other, and embedding reads the same weights.
  void expect_weights(const WeightView& view) {
    Floats values(view.rows, view.cols);
    for (int row = 0; row < view.rows; ++row) dequantize_row(view, row, std::span(&values(row, 0), view.cols));
    Floats exact_x(30, view.cols);  // Eight bits hold these, in runs of any length.
    for (size_t i = 0; i < exact_x.values.size(); ++i) {
      const int code = i % 16 == 5 ? 127 : uniform_int(255) - 127;
      exact_x.values[i] = std::ldexp(static_cast<float>(code), -6 - static_cast<int>(i % view.cols / 64 % 5));
    }
    const Rows x = upload(exact_x);
    const auto matrix = backend().load(MatrixSource{{view}});
    const Floats all = multiply(*matrix, x);
    EXPECT_TRUE(all_close(all, product(exact_x, values), matmul_tolerance(WeightFormat::kF32)));
    for (int rows = 1; rows <= 14; ++rows) {
      EXPECT_TRUE(same_bits(multiply(*matrix, x.slice(rows, rows)), all.slice(rows, rows))) << rows << " rows";
    }

    const Rows out = make_rows(1, view.cols);
    backend().embed(*matrix, backend().upload_input<Token>(std::vector{view.rows - 1}), 1, out);
    Doubles last(1, view.cols);
    std::ranges::copy(values.slice(view.rows - 1, 1).values, last.values.begin());
    EXPECT_TRUE(all_close(read(out), last, 1e-6));
  }

  // Causal attention over `length` rows in passes of `step`, with a move of one slot before the last pass.
  Floats attend(KvFormat format, const AttentionShape& shape, const Attention& inputs, int step) {
    const auto device = make_cpu_backend({.threads = 2, .kv_cache = format}, GetParam().simd_target);
    const int length = inputs.q.count;
    std::vector<std::byte*> pages(length / kPageSlots + 1);
    for (std::byte*& page : pages) page = allocate(device->page_layer_bytes(shape));
    const Rows out = make_rows(length, inputs.q.width);
    const auto run = [&](int first, int count) {
      std::vector<KvRow> rows;
      for (int row = first; row < first + count; ++row) rows.push_back({row, 0, row + 1});
      const KvSegment segment{count, pages};
      device->attention({.plan = device->plan_attention(shape, {&segment, 1}, rows),
                         .q = inputs.q.slice(first, count),
                         .k = inputs.k.slice(first, count),
                         .v = inputs.v.slice(first, count),
                         .scale = inputs.scale,
                         .out = out.slice(first, count)});
    };
    for (int first = 0; first < length - 1; first += step) run(first, std::min(step, length - 1 - first));
    const SlotMove move{length - 2, 3};
    device->move_kv({shape, 1, pages, {&move, 1}});
    run(length - 1, 1);
    return read(out);
  }
};
INSTANTIATE_TEST_SUITE_P(, CpuFormatsTest, testing::ValuesIn(cpu_devices()), testing::PrintToStringParamName());

TEST_P(CpuFormatsTest, AffineGroupsOfAnyMultipleOfSixteen) {
  for (const WeightFormat format : {WeightFormat::kAffine4, WeightFormat::kAffine8}) {
    for (const FloatType type : {FloatType::kF16, FloatType::kF32}) {
      for (const int group : {16, 48, 96}) {
        const WeightOptions options{format, group, type};
        SCOPED_TRACE(options);
        expect_weights(random_weights(70, 864, options).view);
      }
    }
  }
}

TEST_P(CpuFormatsTest, Fp8WithAScaleForEachGroup) {
  for (const int group : {128, 256}) {
    WeightView view = random_weights(70, 712, {WeightFormat::kFp8}).view;
    const Floats scales = random_floats(70, 712 / group + 1, 3e-4F);
    view.group_size = group;
    view.scale_type = FloatType::kF32;
    view.scales = bytes_of(scales);
    expect_weights(view);
  }
}

TEST_P(CpuFormatsTest, SymmetricWeightsStoreNoBiases) {
  WeightView view = random_weights(128, 256, {WeightFormat::kAffine4, 32, FloatType::kF32}).view;
  const auto bytes = [&] { return backend().load(MatrixSource{{view}})->bytes(); };
  const size_t with_biases = bytes();
  Floats scales = random_floats(128, 8, 0.01F);
  scales(0, 0) = 0;
  Floats biases = scales;
  for (float& bias : biases.values) bias *= -8;
  view.scales = bytes_of(scales);
  view.biases = bytes_of(biases);
  expect_weights(view);
  EXPECT_EQ(bytes(), with_biases - sizeof(float) * 128 * 8);

  biases(127, 7) += 0.5F;
  expect_weights(view);
  EXPECT_EQ(bytes(), with_biases - sizeof(float) * 64 * 8);
}

TEST_P(CpuFormatsTest, SixBitCodesTakeSixBits) {
  for (const int group : {16, 32, 128}) {
    WeightView view = random_weights(128, 640, {WeightFormat::kAffine8, group, FloatType::kF16}).view;
    const auto bytes = [&] { return backend().load(MatrixSource{{view}})->bytes(); };
    const size_t with_eight_bits = bytes();
    std::vector<std::byte> codes(128 * 640);
    for (std::byte& code : codes) code = static_cast<std::byte>(uniform_int(64));
    view.values = {codes.data(), 640};
    expect_weights(view);
    EXPECT_EQ(bytes(), with_eight_bits - codes.size() / 4);

    codes.back() = std::byte{64};
    expect_weights(view);
    EXPECT_EQ(bytes(), with_eight_bits - codes.size() / 8);
  }
}

TEST_P(CpuFormatsTest, F16CacheGivesTheBitsOfF32OnRoundedKv) {
  constexpr int kLength = 300;
  for (const AttentionShape shape : {AttentionShape{2, 2, 64}, {6, 2, 72}, {3, 1, 8}}) {
    Floats k = random_floats(kLength, shape.kv_heads * shape.head_size);
    Floats v = random_floats(kLength, k.cols);
    k(280, 1) = 1e6F;  // Both saturate.
    v(7, 2) = -1e9F;
    const Attention inputs{
        .q = random_rows(kLength, shape.heads * shape.head_size), .k = upload(k), .v = upload(v), .scale = 0.2F};
    for (Floats* table : {&k, &v}) {
      for (float& value : table->values) value = from_f16(to_f16(value));
    }
    const Floats expected =
        attend(KvFormat::kF32, shape, {.q = inputs.q, .k = upload(k), .v = upload(v), .scale = 0.2F}, kLength);
    for (const int step : {1, 7, kLength}) {
      EXPECT_TRUE(same_bits(attend(KvFormat::kF16, shape, inputs, step), expected)) << shape.head_size << ", " << step;
    }
  }
}

}  // namespace
}  // namespace stretto
