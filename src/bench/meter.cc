#include "bench/meter.h"

#include <algorithm>
#include <utility>

namespace stretto::bench {

void Meter::matmul(const Matmul& op) {
  if (metering_) matrices_.insert(op.weights);
  device_->matmul(op);
}

void Meter::score(const Scoring& op) {
  const auto embeds_whole_belief = [](const ScoreRequest& request) {
    return request.belief_temperature > 0 && request.belief_top_k == 0 && request.soft_embedding != nullptr;
  };
  if (metering_) {
    matrices_.insert(op.head);
    // Self-conditioning on the whole vocabulary reads the head a second time.
    if (std::ranges::any_of(op.requests, embeds_whole_belief)) reread_bytes_ = op.head->bytes();
  }
  device_->score(op);
}

// While metering, the choices go to memory that outlives the pass.
void Meter::route(const Route& op) {
  Route kept = op;
  if (const int count = op.logits.count * op.top_k; metering_ && count > 0) {
    routings_.push_back({device_->allocate(sizeof(ExpertChoice) * count), count, op.logits.width});
    kept.choices = reinterpret_cast<ExpertChoice*>(routings_.back().choices.get());
  }
  device_->route(kept);
}

void Meter::experts(const Experts& op) {
  Experts kept = op;
  if (metering_ && op.x.count > 0) {
    routings_.back().bank_bytes = op.bank->bytes();
    kept.choices = reinterpret_cast<ExpertChoice*>(routings_.back().choices.get());
  }
  device_->experts(kept);
}

int Meter::count_touched(const Routing& routing) {
  std::vector<ExpertChoice> choices(routing.count);
  device_->download(routing.choices.get(), std::as_writable_bytes(std::span(choices)));
  std::set<int> touched;
  for (const ExpertChoice& choice : choices) touched.insert(choice.expert);
  return static_cast<int>(touched.size());
}

Traffic Meter::stop() {
  Traffic traffic{.weight_bytes = std::exchange(reread_bytes_, 0)};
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
