#include <algorithm>
#include <cmath>

#include "backend/harness.h"

namespace stretto {
namespace {

constexpr int kWidths[] = {1, 4, 72, 576, 4304};

// Some dozens of F32 roundings of numbers up to 10.
constexpr double kTolerance = 2e-5;

class RowwiseTest : public BackendTest {
 protected:
  template <class Formula>
  void expect_rows(Rows out, const Formula& formula) {
    Doubles expected(out.count, out.width);
    for (int row = 0; row < out.count; ++row) {
      for (int col = 0; col < out.width; ++col) expected(row, col) = formula(row, col);
    }
    const double rounding = out.element == Element::kBf16 ? 0x1p-8 : 0;
    EXPECT_TRUE(all_close(read(out), expected, kTolerance, rounding));
  }

  // `run(backend, first, count, out)` queues an op on that range of 300 rows.
  template <class Run>
  void expect_row_invariance(int width, const Run& run) {
    const auto result = [&](Backend& device, int first, int count) {
      const Rows out = make_rows(count, width);
      run(device, first, count, out);
      return read(out);
    };
    const Floats all = result(backend(), 0, 300);
    for (int count = 1; count <= 64; count += count < 33 ? 1 : 31) {
      ASSERT_TRUE(same_bits(result(backend(), count, count), all.slice(count, count))) << count << " rows";
    }
    if (on_gpu()) return;
    for (const int threads : {1, 3}) EXPECT_TRUE(same_bits(result(*open(threads), 0, 300), all));
  }
};
STRETTO_ON_EVERY_BACKEND(RowwiseTest);

Doubles root_mean_squares(const Floats& x, int group, double epsilon) {
  Doubles roots(x.rows, x.cols / group);
  for (size_t i = 0; i < x.values.size(); ++i) roots.values[i / group] += std::pow(x.values[i], 2) / group;
  for (double& value : roots.values) value = std::sqrt(value + epsilon);
  return roots;
}

TEST_P(RowwiseTest, Normalizes) {
  for (const int width : kWidths) {
    for (const Element element : {Element::kF32, operand()}) {
      const Rows x = random_rows(3, width, Element::kF32, 0.1F);
      const Rows weight = random_rows(1, width);
      const Rows out = make_rows(3, width, element);
      const Floats values = read(x);
      const Floats weights = read(weight);
      const Doubles roots = root_mean_squares(values, width, 1e-3);
      backend().norm({.x = x, .weight = weight, .epsilon = 1e-3F, .out = out});
      expect_rows(out, [&](int row, int col) { return weights(0, col) * values(row, col) / roots(row, 0); });
    }
  }
}

TEST_P(RowwiseTest, NormalizesGroupsOntoAResidualInPlace) {
  for (const int group : {4, 72, 216}) {
    const Rows x = random_rows(5, 216);
    const Rows residual = random_rows(5, 216);
    const Rows weight = random_rows(1, group);
    const Floats values = read(x);
    const Floats before = read(residual);
    const Floats weights = read(weight);
    const Doubles roots = root_mean_squares(values, group, 1e-6);
    const auto normalized = [&](int row, int col) { return values(row, col) / roots(row, col / group); };
    backend().norm({.x = x,
                    .weight = weight,
                    .epsilon = 1e-6F,
                    .out = residual,
                    .residual = residual,
                    .scale = 0.5F,
                    .group = group});
    backend().norm({.x = x, .epsilon = 1e-6F, .out = x, .group = group});
    expect_rows(residual, [&](int row, int col) {
      return 0.5 * (before(row, col) + weights(0, col % group) * normalized(row, col));
    });
    expect_rows(x, normalized);
  }
}

// A back end may fuse norms that follow one another, but not those in which a row reads another row's result.
TEST_P(RowwiseTest, NormsInARowGiveTheBitsOfSeparateOnes) {
  // 1,500 rows are more than a GPU starts at once, and few rows have a kernel of their own.
  for (const auto& size : {std::pair{1500, 70}, {1500, 264}, {3, 2816}, {1500, 4104}}) {
    const int rows = size.first;
    const int width = size.second;
    const Rows start = random_rows(rows + 1, width);
    const Rows weight = random_rows(1, width);
    const auto run = [&](bool separately) {
      const Rows x = make_rows(rows + 1, width);
      const Rows y = make_rows(rows, width);
      const Rows out = make_rows(rows, width, operand());
      backend().combine({.a = start, .out = x});
      const Rows head = x.slice(0, rows);
      for (const Norm& op :
           {Norm{.x = head, .weight = weight, .out = y},
            Norm{.x = y, .weight = weight, .out = head, .residual = head, .scale = 0.5F},
            Norm{.x = x.slice(1, rows), .out = y, .residual = y}, Norm{.x = y, .weight = weight, .out = y},
            Norm{.x = y, .weight = weight, .out = y, .residual = head}, Norm{.x = y, .out = y, .residual = y},
            Norm{.x = y, .weight = weight, .out = out}}) {
        backend().norm(op);
        if (separately) run_queued();
      }
      return read(out);
    };
    EXPECT_TRUE(same_bits(run(false), run(true))) << width;
  }
}

TEST_P(RowwiseTest, CombinesAndConverts) {
  for (const int width : kWidths) {
    for (const Element element : {Element::kF32, operand()}) {
      const Rows a = random_rows(3, width, element);
      const Rows bias = random_rows(1, width);
      const Rows copy = make_rows(3, width, element == operand() ? Element::kF32 : operand());
      const Rows clamped = make_rows(3, width);
      const Floats values = read(a);
      const Floats biases = read(bias);
      backend().combine({.a = a, .out = copy});
      backend().combine({.a = a, .a_scale = 2, .out = clamped, .low = -1, .high = 0.5F});
      backend().combine({.a = a, .a_scale = 0.25F, .b = bias.repeated(3), .b_scale = -3, .out = a});
      expect_rows(copy, values);
      expect_rows(clamped, [&](int row, int col) { return std::clamp(2.0 * values(row, col), -1.0, 0.5); });
      expect_rows(a, [&](int row, int col) { return 0.25 * values(row, col) - 3.0 * biases(0, col); });
    }
  }
}

TEST_P(RowwiseTest, GatesByColumnOrByRow) {
  for (const Activation activation :
       {Activation::kIdentity, Activation::kSilu, Activation::kGeluTanh, Activation::kSigmoid}) {
    for (const int gate_width : {1, 77}) {
      for (const Element element : {Element::kF32, operand()}) {
        Floats gates = random_floats(6, gate_width, 2);
        gates(0, 0) = activation == Activation::kIdentity ? 0 : -1e4F;  // Overflows a careless exp.
        gates(1, 0) = activation == Activation::kSigmoid ? 1e4F : 12;
        const Rows gate = upload(gates);
        const Rows x = random_rows(6, 77, element);
        const Floats values = read(x);
        backend().gate({.x = x, .gate = gate, .activation = activation, .out = x});
        expect_rows(
            x, [&](int row, int col) { return values(row, col) * activate(activation, gates(row, col % gate_width)); });
      }
    }
  }
}

TEST_P(RowwiseTest, GathersAndScattersAroundNullPointers) {
  const Rows store = random_rows(4, 80);
  const Rows out = random_rows(3, 75, operand());
  const Rows x = random_rows(3, 70);
  const Floats stored = read(store);
  const Floats before = read(out);
  const Floats values = read(x);
  const auto address = [&](int row) { return reinterpret_cast<float*>(store.slice(row, 1).data); };
  const std::vector<const float*> from = {address(3), nullptr, address(0) + 1};
  const std::vector<float*> to = {nullptr, address(2), address(0)};
  backend().gather(backend().upload_input<const float*>(from), out);
  backend().scatter(x, backend().upload_input<float*>(to), 3);
  expect_rows(out, [&](int row, int col) {
    return row == 0 ? stored(3, col) : row == 1 ? before(1, col) : stored(0, col + 1);
  });
  expect_rows(store, [&](int row, int col) {
    return row % 2 == 0 && col >= 3 && col < 73 ? values(2 - row / 2, col - 3) : stored(row, col);
  });
}

TEST_P(RowwiseTest, RotaryAnglesStayAccurateAtLatePositions) {
  const std::vector<int32_t> positions = {0, 1, 777, 262143, 1000000};
  Floats frequencies(1, 18);
  for (int pair = 0; pair < 18; ++pair) frequencies(0, pair) = std::pow(10000.0F, static_cast<float>(pair) / -18);
  const Rows uploaded = upload(frequencies);
  const Rows out = make_rows(5, 36);
  backend().rotary_angles(backend().upload_input<int32_t>(positions), uploaded, 1.25F, out);
  expect_rows(out, [&](int row, int col) {
    const double angle = static_cast<float>(positions[row]) * frequencies(0, col / 2);
    return 1.25 * (col % 2 == 0 ? std::cos(angle) : std::sin(angle));
  });
}

TEST_P(RowwiseTest, RowsDoNotDependOnTheirNumberOrOnThreads) {
  constexpr int kWidth = 580;
  const Rows x = random_rows(300, kWidth);
  const Rows y = random_rows(300, kWidth);
  expect_row_invariance(kWidth, [&](Backend& device, int first, int count, Rows out) {
    device.norm({.x = x.slice(first, count), .weight = y.slice(0, 1), .epsilon = 1e-6F, .out = out});
    device.gate({.x = out, .gate = y.slice(first, count), .activation = Activation::kGeluTanh, .out = out});
    device.combine({.a = out, .a_scale = 0.3F, .b = x.slice(first, count), .b_scale = 0.7F, .out = out});
  });
}

}  // namespace
}  // namespace stretto
