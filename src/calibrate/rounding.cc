#include "calibrate/rounding.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/cpu/memory.h"
#include "base/error.h"
#include "base/rounding.h"
#include "checkpoint/names.h"
#include "checkpoint/quantize/quantizer.h"

namespace stretto::calibrate {
namespace {

using cpu::row_of;

constexpr int kPanelColumns = 128;  // Within a panel the work is row by row, and between panels it is a matmul.
constexpr int kTokensAtOnce = 512;
constexpr int kSlabRows = 2048;
constexpr int kRowsPerTask = 16;
constexpr float kTopCode = 15;

// F32 rows in `memory`. The stride is off a power of two, so that rows fall in different cache sets.
Rows make_table(Backend& cpu, int rows, int columns, Buffer& memory) {
  const int stride = round_up(columns, 16) + 16;
  const size_t bytes = sizeof(float) * rows * stride;
  memory = cpu.allocate(bytes);
  cpu.zero(memory.get(), bytes);
  return {memory.get(), rows, columns, stride};
}

// out += scale * a . b^T.
void add_product(Backend& cpu, const Rows& a, const Rows& b, float scale, const Rows& out) {
  if (a.width == 0) return;
  const WeightView view{WeightFormat::kF32, b.count, b.width, {b.data, sizeof(float) * b.stride}};
  const std::unique_ptr<Matrix> matrix = cpu.load(MatrixSource{{view}});
  cpu.matmul({.x = a, .weights = matrix.get(), .out = out, .accumulate = true, .scale = scale});
}

void add_scaled(const float* __restrict x, float scale, int count, float* __restrict sums) {
  for (int i = 0; i < count; ++i) sums[i] += scale * x[i];
}

// Calls body(first, end) for short ranges that cover [0, count), in parallel.
template <class Body>
void for_each_range(cpu::ThreadPool& pool, int count, const Body& body) {
  pool.run(ceil_div(count, kRowsPerTask), /*work=*/INT32_MAX,
           [&](int task, int) { body(task * kRowsPerTask, std::min(count, (task + 1) * kRowsPerTask)); });
}

}  // namespace

CompensatedRounder::CompensatedRounder(Workers workers, const Rows& inputs, const std::string& module)
    : workers_(workers), size_(inputs.width), factor_(make_table(workers.cpu, size_, size_, memory_)) {
  STRETTO_CHECK(inputs.count > 0 && size_ % kAffineGroupSize == 0);
  const std::vector<float> energies = order_columns(inputs);
  if (!std::isfinite(std::accumulate(energies.begin(), energies.end(), 0.0F))) {
    fail("cannot calibrate {}: its inputs are not finite", printable(module));
  }
  sum_products(inputs);
  damp(energies, inputs.count);
  factorize(module);

  importance_.resize(size_);
  for (int position = 0; position < size_; ++position) importance_[order_[position]] = pivots_[position];
  for (int first = 0; first < size_; first += kAffineGroupSize) {
    const std::span group(&importance_[first], kAffineGroupSize);
    const double mean = std::accumulate(group.begin(), group.end(), 0.0) / kAffineGroupSize;
    for (float& importance : group) importance = static_cast<float>(importance / mean);
  }
}

float* CompensatedRounder::factor_row(int row) const { return row_of(factor_, row); }

// Returns the sum of squares at each position, which ascends.
std::vector<float> CompensatedRounder::order_columns(const Rows& inputs) {
  std::vector<float> energies(size_);
  for (int token = 0; token < inputs.count; ++token) {
    const float* x = row_of(inputs, token);
    for (int column = 0; column < size_; ++column) energies[column] += x[column] * x[column];
  }
  std::ranges::replace_if(
      energies, [](float energy) { return std::isnan(energy); }, INFINITY);  // NaN has no order.
  order_.resize(size_);
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](int column) { return energies[column]; });
  std::ranges::sort(energies);
  return energies;
}

void CompensatedRounder::sum_products(const Rows& inputs) {
  const int panel = size_ >= 16 * kPanelColumns ? 2 * kPanelColumns : kPanelColumns;
  Buffer memory;
  const Rows table = make_table(workers_.cpu, size_, kTokensAtOnce, memory);
  for (int first_token = 0; first_token < inputs.count; first_token += kTokensAtOnce) {
    const Rows transposed = table.columns(0, std::min(kTokensAtOnce, inputs.count - first_token));
    for_each_range(workers_.pool, transposed.width, [&](int first, int end) {
      for (int position = 0; position < size_; ++position) {
        const float* column = row_of(inputs, first_token) + order_[position];
        float* to = row_of(transposed, position);
        for (int token = first; token < end; ++token) to[token] = column[static_cast<size_t>(token) * inputs.stride];
      }
    });
    for (int first = 0; first < size_; first += panel) {
      const int count = std::min(panel, size_ - first);
      add_product(workers_.cpu, transposed.slice(first, size_ - first), transposed.slice(first, count), 1,
                  factor_.slice(first, size_ - first).columns(first, count));
    }
  }
}

// Shrinks the correlations, by more where there are few tokens for each column, so that the rounding does not exploit
// those that the sample has by chance. Each column is damped in proportion to its own energy: a few columns have
// millions of times that of the others, and a share of the mean would drown all the rest.
void CompensatedRounder::damp(std::span<const float> energies, int tokens) {
  const float share = 0.01F + 0.2F * static_cast<float>(size_) / static_cast<float>(tokens);
  const float least = std::max(0.01F * energies[size_ / 2], 1e-20F);  // For columns that the text never used.
  for (int i = 0; i < size_; ++i) factor_row(i)[i] += share * energies[i] + least;
}

// Turns the row's entries in the columns [first, end) into those of N. The earlier panels have been subtracted already.
void CompensatedRounder::eliminate(int row, int first, int end) {
  float* entries = factor_row(row);
  for (int column = first; column < std::min(end, row); ++column) {
    const float entry = entries[column];
    factor_row(column)[row] = entries[column] = entry / pivots_[column];
    add_scaled(factor_row(column) + column + 1, -entry, std::min(end, row + 1) - column - 1, entries + column + 1);
  }
}

void CompensatedRounder::factorize(const std::string& module) {
  pivots_.resize(size_);
  Buffer memory;
  const Rows scaled = make_table(workers_.cpu, kPanelColumns, size_, memory);
  for (int first = 0; first < size_; first += kPanelColumns) {
    const int end = std::min(first + kPanelColumns, size_);
    for (int row = first; row < end; ++row) {
      std::transform(factor_row(row), factor_row(row) + first, pivots_.begin(), row_of(scaled, row - first),
                     std::multiplies());
    }
    const Rows below = factor_.slice(first, size_ - first);
    add_product(workers_.cpu, below.columns(0, first), scaled.slice(0, end - first).columns(0, first), -1,
                below.columns(first, end - first));
    for (int row = first; row < end; ++row) {
      eliminate(row, first, end);
      pivots_[row] = factor_row(row)[row];
      if (!(pivots_[row] > 0)) fail("cannot calibrate {}: its inputs are too large to factorize", printable(module));
    }
    for_each_range(workers_.pool, size_ - end, [&](int from, int to) {
      for (int row = end + from; row < end + to; ++row) eliminate(row, first, end);
    });
  }
}

// Rows of weights that are rounded together, so that each panel's compensation is one matmul.
class CompensatedRounder::Slab {
 public:
  Slab(const CompensatedRounder& rounder, int rows, QuantizedPlanes& result)
      : rounder_(rounder),
        groups_(rounder.size_ / kAffineGroupSize),
        result_(result),
        table_(make_table(rounder.workers_.cpu, rows, rounder.size_, table_memory_)),
        shifts_(make_table(rounder.workers_.cpu, rows, kPanelColumns, shift_memory_)),
        grids_(static_cast<size_t>(rows) * groups_) {}

  struct Source {
    const ModuleRows* part;
    int row;
  };

  // Fills the result's rows from `first_row` on.
  void round(std::span<const Source> sources, int first_row) {
    const auto& [cpu, pool] = rounder_.workers_;
    const int rows = static_cast<int>(sources.size());
    const int size = rounder_.size_;
    first_row_ = first_row;
    for_each_range(pool, rows, [&](int first, int end) {
      std::vector<float> values(size);
      for (int row = first; row < end; ++row) start_row(row, sources[row], values);
    });
    for (int end = size; end > 0; end -= kPanelColumns) {
      const int first = std::max(end - kPanelColumns, 0);
      const Rows shifts = shifts_.slice(0, rows).columns(0, end - first);
      cpu.zero(shifts.data, sizeof(float) * rows * shifts.stride);
      add_product(cpu, table_.slice(0, rows).columns(end, size - end),
                  rounder_.factor_.slice(first, end - first).columns(end, size - end), 1, shifts);
      for_each_range(pool, rows, [&](int from, int to) { round_panel(from, to, first, end); });
    }
  }

 private:
  // The grids are fixed before any rounding, so that the columns can be taken in any order and still be stored in
  // theirs.
  void start_row(int row, const Source& source, std::span<float> values) {
    read_row_to_quantize(source.part->weights, source.row, source.part->module, values);
    for (int group = 0; group < groups_; ++group) {
      const int first = group * kAffineGroupSize;
      const Grid& grid = grids_[row * groups_ + group] =
          choose_grid(&values[first], &rounder_.importance_[first], kTopCode);
      result_.scales(first_row_ + row)[group] = to_bf16(grid.scale);
      result_.biases(first_row_ + row)[group] = to_bf16(grid.bias);
    }
    std::ranges::transform(rounder_.order_, row_of(table_, row), [&](int column) { return values[column]; });
    std::fill_n(result_.codes(first_row_ + row), values.size() / 2, 0);
  }

  // The rows are the inner loop, since within a row each step waits for the one before.
  void round_panel(int first_row, int end_row, int first, int end) {
    for (int position = end - 1; position >= first; --position) {
      const int column = rounder_.order_[position];
      const float* coupling = rounder_.factor_row(position) + first;
      for (int row = first_row; row < end_row; ++row) {
        const Grid& grid = grids_[row * groups_ + column / kAffineGroupSize];
        float* shifts = row_of(shifts_, row);
        float& weight = row_of(table_, row)[position];
        const float code = grid.nearest_code((weight + shifts[position - first] - grid.bias) / grid.scale);
        result_.codes(first_row_ + row)[column / 2] |= static_cast<int>(code) << column % 2 * 4;
        weight -= grid.scale * code + grid.bias;
        add_scaled(coupling, weight, position - first, shifts);
      }
    }
  }

  const CompensatedRounder& rounder_;
  int groups_;
  QuantizedPlanes& result_;
  int first_row_ = 0;
  Buffer table_memory_;
  Buffer shift_memory_;
  Rows table_;   // [rows, size], by position: the weights, each replaced by its error once it is rounded.
  Rows shifts_;  // [rows, panel]: what the errors so far add to the weights of the current panel.
  std::vector<Grid> grids_;
};

WeightView CompensatedRounder::round(std::span<const ModuleRows> parts) const {
  std::vector<Slab::Source> sources;
  for (const ModuleRows& part : parts) {
    for (int row = 0; row < part.weights.rows; ++row) sources.push_back({&part, row});
  }
  const int rows = static_cast<int>(sources.size());
  QuantizedPlanes result(WeightFormat::kAffine4, rows, size_);
  Slab slab(*this, std::min(rows, kSlabRows), result);
  for (int first = 0; first < rows; first += kSlabRows) {
    slab.round(std::span(sources).subspan(first, std::min(kSlabRows, rows - first)), first);
  }
  return result.view();
}

}  // namespace stretto::calibrate
