#include "bench/meter.h"

#include <algorithm>
#include <numeric>

namespace stretto::bench {

void Meter::matmul(const Matmul& op) {
  if (metering_) matrices_.insert(op.weights);
  device_->matmul(op);
}

void Meter::score(const Scoring& op) {
  if (metering_) matrices_.insert(op.head);
  device_->score(op);
}

void Meter::experts(const Experts& op) {
  if (const Rows& logits = op.router_logits; metering_ && logits.count > 0) {
    Buffer memory = device_->allocate(sizeof(float) * logits.count * logits.width);
    device_->combine({.a = logits, .out = {memory.get(), logits.count, logits.width, logits.width}});
    routings_.push_back({std::move(memory), logits.count, logits.width, op.top_k, op.bank->bytes()});
  }
  device_->experts(op);
}

int Meter::count_touched(const Routing& routing) {
  std::vector<float> logits(static_cast<size_t>(routing.rows) * routing.experts);
  device_->download(routing.logits.get(), std::as_writable_bytes(std::span(logits)));
  std::set<int> touched;
  std::vector<int> order(routing.experts);
  for (size_t first = 0; first < logits.size(); first += routing.experts) {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int a, int b) { return logits[first + a] > logits[first + b]; });
    touched.insert(order.begin(), order.begin() + routing.top_k);
  }
  return static_cast<int>(touched.size());
}

Traffic Meter::stop() {
  Traffic traffic;
  for (const Matrix* matrix : matrices_) traffic.weight_bytes += matrix->bytes();
  for (const Routing& routing : routings_) {
    traffic.experts_touched.push_back(count_touched(routing));
    traffic.weight_bytes += routing.bank_bytes / routing.experts * traffic.experts_touched.back();
  }
  metering_ = false;
  matrices_.clear();
  routings_.clear();
  return traffic;
}

}  // namespace stretto::bench
