#include "decode/cost_model.h"

#include <algorithm>
#include <bit>

#include "base/rounding.h"

namespace stretto {
namespace {

// The first runs of a size pay for allocations and graph capture, so a timing counts in full only from this many on.
constexpr int kTrustedSamples = 3;
constexpr double kUncertaintyDiscount = 0.04;
constexpr double kMaxFirstSlowdown = 2;  // A lone timing within this factor of the estimate does not replace it.

// An old timing is discounted too, until its size is tried again, since it may have been taken on a busy machine.
constexpr int kAgingSteps = 1024;
constexpr double kMaxDiscount = 0.75;

constexpr int kMaxGrowth = 4;
constexpr int kKvTokensPerBucket = 2048;  // Below this many, attention is a small part of a pass.

// Larger sizes share a point, as a GPU's matmuls round their rows up to a tile.
int bucket_of(int size) { return size <= 32 ? size : round_up(size, 16); }

}  // namespace

// Noise only ever adds time, so the fastest sample is the best estimate.
void CostCurve::Point::add(double sample, double estimate) {
  samples[count++ % samples.size()] = sample;
  seconds = *std::min_element(samples.begin(), samples.begin() + std::min<int64_t>(count, samples.size()));
  if (count == 1 && sample <= kMaxFirstSlowdown * estimate) seconds = std::min(estimate, sample);
}

double CostCurve::Point::optimistic_seconds(int64_t now) const {
  const int64_t discounts = (count > 0 && count < kTrustedSamples) + (now - step) / kAgingSteps;
  return seconds * (1 - std::min(kMaxDiscount, kUncertaintyDiscount * discounts));
}

void CostCurve::record(int size, double seconds, int64_t step) {
  const double before = empty() ? seconds : interpolate(size, [](const Point& point) { return point.seconds; });
  const int bucket = bucket_of(size);
  Point& point = points_.try_emplace(bucket, Point{.size = bucket}).first->second;
  point.add(seconds, before);
  point.step = step;
  if (shifts_left_ == 0) return;
  --shifts_left_;
  for (auto& [other_bucket, other] : points_) {
    if (other.count == 0) other.seconds = std::max(other.seconds + point.seconds - before, other.seconds / 4);
  }
}

void CostCurve::start_from(const CostCurve& other) {
  for (const auto& [bucket, point] : other.points_) {
    points_[bucket] = {.size = bucket, .seconds = point.seconds, .step = point.step};
  }
  shifts_left_ = kTrustedSamples;
}

template <class Value>
double CostCurve::interpolate(int size, Value value) const {
  size = bucket_of(size);
  const auto line = [&](const Point& from, const Point& to, const Point& through) {
    const double slope = &from == &to ? 0 : std::max(0.0, value(to) - value(from)) / (to.size - from.size);
    return value(through) + slope * (size - through.size);
  };
  const Point& first = points_.begin()->second;
  const Point& last = points_.rbegin()->second;
  if (size > last.size) return line(first, last, last);
  if (size < first.size) {
    const double proportional = value(first) * size / first.size;
    return &first == &last ? proportional : std::max(proportional, line(first, last, first));
  }
  auto above = points_.lower_bound(size);
  // A size with enough timings is not capped by the larger sizes, as the others are below. Their estimates may be too
  // low, and stay so if they are never chosen.
  if (above->first == size && above->second.count >= kTrustedSamples) return value(above->second);
  double seconds =
      above->first == size ? value(above->second) : line(std::prev(above)->second, above->second, above->second);
  // Fewer rows never cost more than more rows do.
  for (; above != points_.end(); ++above) seconds = std::min(seconds, value(above->second));
  return seconds;
}

std::optional<double> CostCurve::seconds(int size, int64_t step) const {
  if (points_.empty()) return 0.0;
  if (size > kMaxGrowth * points_.rbegin()->first) return std::nullopt;
  return interpolate(size, [step](const Point& point) { return point.optimistic_seconds(step); });
}

void CostModel::begin_step(const Load& load) {
  if (drafting_.drafts > 0 && drafting_.counts) current_->drafting.record(drafting_.drafts, drafting_.seconds, step_);
  drafting_ = {};
  load_ = load;
  ++step_;
  const Curves* previous = current_;
  current_ = &curves_[{std::bit_width<unsigned>(load.auto_requests),
                       std::bit_width<uint64_t>(load.kv_tokens / kKvTokensPerBucket)}];
  if (current_->pass.empty()) current_->pass.start_from(previous->pass);
  if (current_->drafting.empty()) current_->drafting.start_from(previous->drafting);
  for (auto& [key, history] : histories_) history.last_step = std::exchange(history.this_step, {});
}

void CostModel::record_pass(int rows, double seconds) { current_->pass.record(rows, seconds, step_); }

void CostModel::record_drafting(int drafts, double seconds) {
  drafting_.drafts += drafts;
  drafting_.seconds += seconds;
}

std::optional<double> CostModel::pass_seconds(int rows) const {
  return current_->pass.seconds(load_.other_rows + load_.auto_requests * rows, step_);
}

std::optional<double> CostModel::drafting_seconds(int drafts) const {
  return current_->drafting.seconds(load_.auto_requests * drafts, step_);
}

}  // namespace stretto
