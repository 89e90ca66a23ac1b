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
constexpr int kTokensAtOnce = 2048;
constexpr int kSlabRows = 2048;
constexpr int kRowsPerTask = 16;
constexpr float kTopCode = 15;

// Every later token attends to a sequence's first, so an error there counts for more than one token's.
constexpr float kSinkWeight = 16;

// F32 rows in `memory`. The stride is off a power of two, so that rows fall in different cache sets.
Rows make_table(Backend& cpu, int rows, int columns, Buffer& memory) {
  const int stride = round_up(columns, 16) + 16;
  const size_t bytes = sizeof(float) * rows * stride;
  memory = cpu.allocate(bytes);
  cpu.zero(memory.get(), bytes);
  return {memory.get(), rows, columns, stride};
}

// out += scale * a . b^T.
void add_product(Backend& cpu, const Rows& a, const WeightView& b, float scale, const Rows& out) {
  if (a.width == 0) return;
  const std::unique_ptr<Matrix> matrix = cpu.load(MatrixSource{{b}});
  cpu.matmul({.x = a, .weights = matrix.get(), .out = out, .accumulate = true, .scale = scale});
}

void add_product(Backend& cpu, const Rows& a, const Rows& b, float scale, const Rows& out) {
  add_product(cpu, a, WeightView{WeightFormat::kF32, b.count, b.width, {b.data, sizeof(float) * b.stride}}, scale, out);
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

Rows gather_scaled(Backend& cpu, const Rows& from, std::span<const int> rows, float scale, Buffer& memory) {
  const Rows table = make_table(cpu, static_cast<int>(rows.size()), from.width, memory);
  for (int i = 0; i < table.count; ++i) add_scaled(row_of(from, rows[i]), scale, from.width, row_of(table, i));
  return table;
}

// Each column's sum of squares.
std::vector<float> column_energies(const Rows& inputs) {
  std::vector<float> energies(inputs.width);
  for (int token = 0; token < inputs.count; ++token) {
    const float* x = row_of(inputs, token);
    for (int column = 0; column < inputs.width; ++column) energies[column] += x[column] * x[column];
  }
  return energies;
}

// Some tokens' inputs with a row for each column, rounded to 8 bits so that their products take the integer kernels,
// which are three times as fast. They are rounded as those kernels round activations, so that both operands are the
// same numbers, and the sum of their products is positive semidefinite whatever the rounding errors are.
class TransposedInputs {
 public:
  TransposedInputs(Workers workers, std::span<const int> order, int most_tokens)
      : pool_(workers.pool),
        positions_(order.size()),
        most_runs_(ceil_div(most_tokens, kRun)),
        values_(make_table(workers.cpu, static_cast<int>(order.size()), most_runs_ * kRun, memory_)),
        codes_(order.size() * values_.stride),
        scales_(order.size() * most_runs_),
        biases_(scales_.size()) {
    for (int position = 0; position < values_.count; ++position) positions_[order[position]] = position;
  }

  void fill(const Rows& inputs) {
    const int runs = ceil_div(inputs.count, kRun);
    values_.width = runs * kRun;
    pool_.run(runs, /*work=*/INT32_MAX, [&](int run, int) {
      fill_run(inputs.slice(run * kRun, std::min(kRun, inputs.count - run * kRun)), run);
    });
  }

  const Rows& as_rows() const { return values_; }

  WeightView as_weights() const {
    const auto plane = [](const auto& numbers, size_t stride) {
      return ByteRows{std::as_bytes(std::span(numbers)).data(), stride * sizeof(numbers[0])};
    };
    return {.format = WeightFormat::kAffine8,
            .rows = values_.count,
            .cols = values_.width,
            .values = plane(codes_, values_.stride),
            .group_size = kRun,
            .scale_type = FloatType::kF32,
            .scales = plane(scales_, most_runs_),
            .biases = plane(biases_, most_runs_)};
  }

 private:
  static constexpr int kRun = kAffineGroupSize;
  static constexpr float kLargestLevel = 127;
  static constexpr float kZeroPoint = 128;

  // Takes the columns in their stored order, so that each cache line of the inputs is fetched once.
  void fill_run(const Rows& tokens, int run) {
    constexpr int kColumns = cpu::kCacheLine / sizeof(float);
    for (int first = 0; first < tokens.width; first += kColumns) {
      float columns[kColumns][kRun] = {};
      for (int token = 0; token < tokens.count; ++token) {
        const float* line = row_of(tokens, token) + first;
        __builtin_prefetch(line + kColumns, 0, 2);
        for (int i = 0; i < kColumns; ++i) columns[i][token] = line[i];
      }
      for (int i = 0; i < kColumns; ++i) round_run(columns[i], positions_[first + i], run);
    }
  }

  void round_run(const float (&inputs)[kRun], size_t position, int run) {
    const ValueRange range = range_of(inputs);
    const float scale = std::max({range.high, -range.low, 1e-15F}) / kLargestLevel;
    const Grid grid{scale, -kZeroPoint * scale, kZeroPoint + kLargestLevel};
    scales_[position * most_runs_ + run] = grid.scale;
    biases_[position * most_runs_ + run] = grid.bias;
    float* __restrict values = row_of(values_, static_cast<int>(position)) + run * kRun;
    uint8_t* __restrict codes = &codes_[position * values_.stride + run * kRun];
    for (int i = 0; i < kRun; ++i) {
      const float code = grid.nearest_code(inputs[i] * (1 / scale) + kZeroPoint);
      codes[i] = static_cast<uint8_t>(code);
      values[i] = (code - kZeroPoint) * scale;
    }
  }

  cpu::ThreadPool& pool_;
  std::vector<int> positions_;  // The row that each column of the inputs becomes.
  int most_runs_;
  Buffer memory_;
  Rows values_;
  std::vector<uint8_t> codes_;
  std::vector<float> scales_;
  std::vector<float> biases_;
};

}  // namespace

CompensatedRounder::CompensatedRounder(Workers workers, const Rows& inputs, std::span<const int> sinks,
                                       const std::string& module)
    : workers_(workers), size_(inputs.width), order_(size_), factor_(make_table(workers.cpu, size_, size_, memory_)) {
  STRETTO_CHECK(inputs.count > 0 && size_ % kAffineGroupSize == 0);
  Buffer sink_memory;
  const Rows sinks_again = gather_scaled(workers.cpu, inputs, sinks, std::sqrt(kSinkWeight - 1), sink_memory);
  std::vector<float> energies = column_energies(inputs);
  std::vector<float> sampled_energies = column_energies(sinks_again);
  for (int column = 0; column < size_; ++column) {
    const float again = sampled_energies[column];
    sampled_energies[column] = std::max(energies[column] - again / (kSinkWeight - 1), 0.0F);
    energies[column] += again;
    if (!std::isfinite(energies[column])) fail("cannot calibrate {}: its inputs are not finite", printable(module));
  }
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](int column) { return energies[column]; });

  sum_products(inputs);
  if (!sinks.empty()) sum_products(sinks_again);
  damp(energies, sampled_energies, inputs.count);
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

void CompensatedRounder::sum_products(const Rows& inputs) {
  const int panel = std::clamp(round_up(size_ / 8, kAffineGroupSize), kPanelColumns, 4 * kPanelColumns);
  TransposedInputs transposed(workers_, order_, std::min(inputs.count, kTokensAtOnce));
  for (int first_token = 0; first_token < inputs.count; first_token += kTokensAtOnce) {
    transposed.fill(inputs.slice(first_token, std::min(kTokensAtOnce, inputs.count - first_token)));
    for (int first = 0; first < size_; first += panel) {
      const int count = std::min(panel, size_ - first);
      add_product(workers_.cpu, transposed.as_rows().slice(first, size_ - first),
                  transposed.as_weights().row_range(first, count), 1,
                  factor_.slice(first, size_ - first).columns(first, count));
    }
  }
}

// Shrinks the correlations, by more where there are few tokens for each column, so that the rounding does not exploit
// those that the sample has by chance. Each column is damped in proportion to its own energy: a few columns have
// millions of times that of the others, and a share of the mean would drown all the rest. The sinks are alike in every
// text, so `sampled_energies` leaves them out.
void CompensatedRounder::damp(std::span<const float> energies, std::span<const float> sampled_energies, int tokens) {
  const float share = 0.5F * static_cast<float>(size_) / static_cast<float>(tokens);
  const float least = std::max(0.01F * energies[order_[size_ / 2]], 1e-20F);  // For columns that the text never used.
  for (int i = 0; i < size_; ++i) {
    factor_row(i)[i] += 0.01F * energies[order_[i]] + share * sampled_energies[order_[i]] + least;
  }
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
