#include "decode/cost_model.h"

#include <algorithm>
#include <bit>

namespace stretto {
namespace {

// A timing is forgotten after this many steps, and so taken again. The first runs of a size pay for allocations and
// graph capture, so one that rests on few samples goes sooner.
constexpr int kTrustedSteps = 512;
constexpr int kDoubtedSteps = 48;
constexpr int kTrustedSamples = 3;

constexpr int kMaxGrowth = 4;
constexpr int kKeysAlike = 2048;  // Below this many, attention is a small part of a pass.

}  // namespace

// Noise only ever adds time.
double CostCurve::Point::seconds() const {
  return *std::min_element(samples.begin(), samples.begin() + std::min<int>(count, samples.size()));
}

bool CostCurve::Point::fresh(int64_t now) const {
  return now - step < (count >= kTrustedSamples ? kTrustedSteps : kDoubtedSteps);
}

void CostCurve::record(int size, double seconds, int64_t step) {
  Point& point = points_[size <= 32 ? size : (size + 15) / 16 * 16];
  point.size = size;
  point.samples[point.count++ % point.samples.size()] = seconds;
  point.step = step;
}

bool CostCurve::has_timed_up_to(int size, int64_t step) const {
  return std::ranges::any_of(points_,
                             [&](const auto& entry) { return entry.second.fresh(step) && entry.second.size <= size; });
}

std::optional<double> CostCurve::seconds(int size, int64_t step) const {
  const Point* first = nullptr;
  const Point* below = nullptr;
  const Point* above = nullptr;
  double ceiling = 0;  // A smaller size never really costs more.
  for (const auto& [bucket, point] : points_) {
    if (!point.fresh(step)) continue;
    if (first == nullptr) first = &point;
    if (point.size <= size) below = &point;
    if (point.size < size) continue;
    ceiling = above == nullptr ? point.seconds() : std::min(ceiling, point.seconds());
    if (above == nullptr) above = &point;
  }
  if (first == nullptr) return 0.0;
  if (below == nullptr) return ceiling * size / above->size;
  if (below == above) return ceiling;

  const auto slope = [](const Point& from, const Point& to) {
    return &from == &to ? 0 : std::max(0.0, to.seconds() - from.seconds()) / (to.size - from.size);
  };
  if (above != nullptr) return std::min(ceiling, below->seconds() + slope(*below, *above) * (size - below->size));
  if (size > kMaxGrowth * below->size) return std::nullopt;
  return below->seconds() + slope(*first, *below) * (size - below->size);
}

void CostModel::begin_step(const Load& load) {
  load_ = load;
  ++step_;
  current_ = &curves_[{std::bit_width<unsigned>(load.followers), std::bit_width<uint64_t>(load.keys / kKeysAlike)}];
}

void CostModel::record_pass(int rows, double seconds) { current_->pass.record(rows, seconds, step_); }

void CostModel::record_drafting(int drafts, double seconds) { current_->drafting.record(drafts, seconds, step_); }

bool CostModel::knows_plain_pass() const {
  return current_->pass.has_timed_up_to(load_.other_rows + load_.followers, step_);
}

std::optional<double> CostModel::pass_seconds(int rows) const {
  return current_->pass.seconds(load_.other_rows + load_.followers * rows, step_);
}

std::optional<double> CostModel::drafting_seconds(int drafts) const {
  return current_->drafting.seconds(load_.followers * drafts, step_);
}

}  // namespace stretto
