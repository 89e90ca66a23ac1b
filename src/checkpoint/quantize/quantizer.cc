#include "checkpoint/quantize/quantizer.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include "base/dequantize.h"
#include "base/error.h"
#include "base/floats.h"
#include "base/rounding.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

constexpr int kFp8ColumnMultiple = 16;  // What other engines' FP8 kernels need.
constexpr int kElementsPerTask = 1 << 17;
constexpr float kLeastScale = 0x1p-100F;  // Keeps a scale's inverse finite.
constexpr float kLargestWeight = 0x1p100F;

// Four floats, which is one register on every processor that we build for.
using Lanes = float __attribute__((vector_size(16)));
constexpr int kLanes = sizeof(Lanes) / sizeof(float);

Lanes load_lanes(const float* values) { return load_unaligned<Lanes>(reinterpret_cast<const std::byte*>(values)); }
float sum(Lanes lanes) { return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]); }

struct Range {
  float low;
  float high;
};

// The number of values is a multiple of kLanes.
Range range_of(std::span<const float> values) {
  Lanes low = load_lanes(values.data());
  Lanes high = low;
  for (size_t i = kLanes; i < values.size(); i += kLanes) {
    const Lanes next = load_lanes(&values[i]);
    low = next < low ? next : low;
    high = next > high ? next : high;
  }
  return {std::min({low[0], low[1], low[2], low[3]}), std::max({high[0], high[1], high[2], high[3]})};
}

// The levels of a group: bias + scale * code, with codes from 0 to `top`. Both numbers are exact in BF16, so that codes
// are chosen for the levels that will really be stored.
struct Grid {
  static Grid rounded(float scale, float bias, float top) {
    return {from_bf16(to_bf16(std::max(scale, kLeastScale))), from_bf16(to_bf16(bias)), top};
  }

  Lanes position(const float* values) const { return (load_lanes(values) - bias) * (1 / scale); }

  Lanes nearest_code(Lanes position) const {
    constexpr float kRounder = 0x1p23F;  // A sum with it has no bits left for a fraction.
    const Lanes tops = Lanes{} + top;
    position = position > Lanes{} ? position : Lanes{};
    return ((position < tops ? position : tops) + kRounder) - kRounder;
  }

  float scale;
  float bias;
  float top;
};

struct Trial {
  float error;  // Squared, over the group.
  Grid refit;   // The least-squares grid for the same codes.
  float refit_error;
};

Trial try_grid(const float* group, const Grid& grid) {
  Lanes codes{}, squared_codes{}, misses{}, squared_misses{}, products{};
  for (int i = 0; i < kAffineGroupSize; i += kLanes) {
    const Lanes position = grid.position(group + i);
    const Lanes code = grid.nearest_code(position);
    const Lanes miss = position - code;
    codes += code;
    squared_codes += code * code;
    misses += miss;
    squared_misses += miss * miss;
    products += miss * code;
  }
  // Regresses the misses on the codes.
  const float mean_code = sum(codes) / kAffineGroupSize;
  const float mean_miss = sum(misses) / kAffineGroupSize;
  const float variation = sum(squared_codes) - mean_code * sum(codes);
  const float covariation = sum(products) - mean_code * sum(misses);
  const float slope = variation > 0.5F ? covariation / variation : 0;
  const float remaining = sum(squared_misses) - mean_miss * sum(misses) - slope * covariation;
  const Grid refit =
      Grid::rounded(grid.scale * (1 + slope), grid.bias + grid.scale * (mean_miss - slope * mean_code), grid.top);
  return {sum(squared_misses) * grid.scale * grid.scale, refit, remaining * grid.scale * grid.scale};
}

// Starts from the grid that spans the group and from a few that clip its ends, refits the most promising, and returns
// the best that it saw. So the squared error is never above that of the spanning grid.
Grid choose_grid(const float* group, float top) {
  constexpr std::array<Range, 3> kClippedSteps = {{{0.5F, 0}, {0, 0.5F}, {0.5F, 0.5F}}};
  constexpr int kRefits = 2;
  const Range range = range_of({group, kAffineGroupSize});
  const float step = (range.high - range.low) / top;
  Grid best = Grid::rounded(step, range.low, top);
  if (top > 15) return best;  // At 8 bits the search gains 2% of an error that is already small.
  Trial lead = try_grid(group, best);
  float least_error = lead.error;
  const auto consider = [&](Grid grid) {
    const Trial trial = try_grid(group, grid);
    if (trial.error < least_error) {
      least_error = trial.error;
      best = grid;
    }
    if (trial.refit_error < lead.refit_error) lead = trial;
  };
  for (const Range& clip : kClippedSteps) {
    consider(Grid::rounded(step * (1 - (clip.low + clip.high) / top), range.low + clip.low * step, top));
  }
  for (int i = 0; i < kRefits; ++i) consider(lead.refit);
  return best;
}

void quantize_affine_row(std::span<const float> row, int bits, uint8_t* codes, uint16_t* scales, uint16_t* biases) {
  for (size_t first = 0; first < row.size(); first += kAffineGroupSize) {
    const Grid grid = choose_grid(&row[first], static_cast<float>((1 << bits) - 1));
    *scales++ = to_bf16(grid.scale);
    *biases++ = to_bf16(grid.bias);
    std::array<float, kAffineGroupSize> chosen;
    for (int i = 0; i < kAffineGroupSize; i += kLanes) {
      const Lanes code = grid.nearest_code(grid.position(&row[first + i]));
      std::memcpy(&chosen[i], &code, sizeof(code));
    }
    if (bits == 8) {
      for (const float code : chosen) *codes++ = static_cast<uint8_t>(code);
    } else {
      for (int i = 0; i < kAffineGroupSize; i += 2) *codes++ = static_cast<uint8_t>(chosen[i] + 16 * chosen[i + 1]);
    }
  }
}

// A float's error is relative, so the scale matters only in that nothing should be clipped or flushed to zero.
void quantize_fp8_row(std::span<const float> row, uint8_t* codes, uint16_t* scale) {
  const Range range = range_of(row);
  *scale = to_bf16(std::max(std::max(range.high, -range.low) / kMaxE4m3, kLeastScale));
  const float divisor = from_bf16(*scale);
  for (const float value : row) *codes++ = to_e4m3(value / divisor);
}

bool all_in_range(std::span<const float> values) {
  int outside = 0;
  for (const float value : values) outside |= !(std::fabs(value) <= kLargestWeight);
  return outside == 0;
}

// Calls `task` for each index below `count`, and passes on an exception once all threads have stopped.
void run_in_parallel(int count, const std::function<void(int)>& task) {
  std::atomic<int> next = 0;
  const auto work = [&] {
    for (int index = next++; index < count; index = next++) task(index);
  };
  std::vector<std::future<void>> others;
  const int threads = std::min(count, static_cast<int>(std::thread::hardware_concurrency()));
  for (int i = 1; i < threads; ++i) others.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& other : others) other.get();
}

struct Planes {
  std::unique_ptr<uint8_t[]> codes;  // Not a vector, so that the threads are the first to touch its pages.
  std::vector<uint16_t> scales;
  std::vector<uint16_t> biases;
};

}  // namespace

void check_quantize_target(WeightFormat format) {
  if (!is_quantized(format) || format == WeightFormat::kNvfp4) reject("weights can be quantized to fp8, int8 or int4");
}

void refuse_requantizing(std::string_view module, std::string_view format) {
  reject("the checkpoint is already quantized ({} is {}); quantize the original instead", printable(module), format);
}

bool should_quantize(std::string_view module, int cols, WeightFormat format) {
  const auto mentions = [&](std::string_view word) { return module.find(word) != std::string_view::npos; };
  const bool routes =
      mentions("router") || mentions("centroids") || module.ends_with(".gate") || module.ends_with("expert_gate");
  if (routes || mentions("vision") || mentions("visual") || mentions("audio")) return false;
  // The published FP8 layout has no quantized embedding tables.
  if (format == WeightFormat::kFp8) return cols % kFp8ColumnMultiple == 0 && !mentions("embed_tokens");
  return cols % kAffineGroupSize == 0;
}

WeightView quantize_matrix(const WeightView& source, WeightFormat format, std::string_view module) {
  const bool affine = format != WeightFormat::kFp8;
  WeightView result{.format = format, .rows = source.rows, .cols = source.cols};
  result.group_size = affine ? kAffineGroupSize : source.cols;
  STRETTO_CHECK(source.cols % result.group_size == 0 && source.cols % kLanes == 0);
  const size_t row_bytes = static_cast<size_t>(source.cols) * value_bits(format) / 8;
  const size_t groups = source.cols / result.group_size;
  const auto planes = std::make_shared<Planes>();
  planes->codes = std::make_unique_for_overwrite<uint8_t[]>(source.rows * row_bytes);
  planes->scales.resize(source.rows * groups);
  planes->biases.resize(affine ? source.rows * groups : 0);

  const int64_t rows_per_task = kElementsPerTask / source.cols + 1;
  run_in_parallel(static_cast<int>(ceil_div<int64_t>(source.rows, rows_per_task)), [&](int task) {
    std::vector<float> values(source.cols);
    const int64_t end = std::min<int64_t>((task + 1) * rows_per_task, source.rows);
    for (int64_t row = task * rows_per_task; row < end; ++row) {
      dequantize_row(source, row, values);
      if (!all_in_range(values)) fail("cannot quantize {}: it holds NaN, infinite or huge values", printable(module));
      uint8_t* codes = &planes->codes[row * row_bytes];
      uint16_t* scales = &planes->scales[row * groups];
      if (affine) {
        quantize_affine_row(values, value_bits(format), codes, scales, &planes->biases[row * groups]);
      } else {
        quantize_fp8_row(values, codes, scales);
      }
    }
  });

  const auto bytes = [](const void* data) { return static_cast<const std::byte*>(data); };
  result.values = {bytes(planes->codes.get()), row_bytes};
  result.scales = {bytes(planes->scales.data()), groups * sizeof(uint16_t)};
  if (affine) result.biases = {bytes(planes->biases.data()), groups * sizeof(uint16_t)};
  result.owner = planes;
  return result;
}

}  // namespace stretto
