#include "checkpoint/quantize/grid.h"

#include <array>

namespace stretto {
namespace {

float sum(Lanes lanes) { return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]); }

struct Trial {
  float error;  // Squared, over the group.
  Grid refit;   // The least-squares grid for the same codes.
  float refit_error;
};

// weigh(i, x) is x times the importances from index i on.
template <class Weigh>
Trial try_grid(const float* group, const Grid& grid, const Weigh& weigh) {
  Lanes codes{}, squared_codes{}, misses{}, squared_misses{}, products{};
  for (int i = 0; i < kAffineGroupSize; i += kLanes) {
    const Lanes position = grid.position(group + i);
    const Lanes code = grid.nearest_code(position);
    const Lanes miss = position - code;
    codes += weigh(i, code);
    squared_codes += weigh(i, code) * code;
    misses += weigh(i, miss);
    squared_misses += weigh(i, miss) * miss;
    products += weigh(i, miss) * code;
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

// Starts from the grid that spans the group and from some that clip its ends by so many steps, refits the most
// promising, and returns the best that it saw.
template <class Weigh>
Grid search(const float* group, float top, std::span<const ValueRange> clipped_steps, const Weigh& weigh) {
  constexpr int kRefits = 2;
  const ValueRange range = range_of({group, kAffineGroupSize});
  const float step = (range.high - range.low) / top;
  Grid best = Grid::rounded(step, range.low, top);
  if (top > 15) return best;  // At 8 bits the search gains 2% of an error that is already small.
  Trial lead = try_grid(group, best, weigh);
  float least_error = lead.error;
  const auto consider = [&](Grid grid) {
    const Trial trial = try_grid(group, grid, weigh);
    if (trial.error < least_error) {
      least_error = trial.error;
      best = grid;
    }
    if (trial.refit_error < lead.refit_error) lead = trial;
  };
  for (const ValueRange& clip : clipped_steps) {
    consider(Grid::rounded(step * (1 - (clip.low + clip.high) / top), range.low + clip.low * step, top));
  }
  for (int i = 0; i < kRefits; ++i) consider(lead.refit);
  return best;
}

}  // namespace

ValueRange range_of(std::span<const float> values) {
  Lanes low = load_lanes(values.data());
  Lanes high = low;
  for (size_t i = kLanes; i < values.size(); i += kLanes) {
    const Lanes next = load_lanes(&values[i]);
    low = next < low ? next : low;
    high = next > high ? next : high;
  }
  return {std::min({low[0], low[1], low[2], low[3]}), std::max({high[0], high[1], high[2], high[3]})};
}

Grid choose_grid(const float* group, float top) {
  static constexpr std::array<ValueRange, 3> kClippedSteps = {{{0.5F, 0}, {0, 0.5F}, {0.5F, 0.5F}}};
  return search(group, top, kClippedSteps, [](int, Lanes x) { return x; });
}

// More grids are tried here, since a few weights may carry most of the importance and one grid may happen to suit them.
Grid choose_grid(const float* group, const float* importance, float top) {
  static constexpr std::array<ValueRange, 8> kClippedSteps = {
      {{0, 0.3F}, {0, 0.6F}, {0.3F, 0}, {0.3F, 0.3F}, {0.3F, 0.6F}, {0.6F, 0}, {0.6F, 0.3F}, {0.6F, 0.6F}}};
  return search(group, top, kClippedSteps, [&](int i, Lanes x) { return x * load_lanes(importance + i); });
}

}  // namespace stretto
