// Sees what a pass reads, by standing between the engine and its back end.
#pragma once

#include <memory>
#include <set>
#include <vector>

#include "backend/forwarding_backend.h"

namespace stretto::bench {

struct Traffic {
  size_t weight_bytes = 0;           // Each matrix once, and only the experts that some row chose.
  std::vector<int> experts_touched;  // In each layer that has experts.
};

class Meter final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  // Around a pass that is not timed, since metering allocates memory for the routers' choices.
  void start() { metering_ = true; }
  Traffic stop();

  void matmul(const Matmul& op) override;
  void route(const Route& op) override;
  void experts(const Experts& op) override;
  void score(const Scoring& op) override;

 private:
  struct Routing {
    Buffer choices;
    int count = 0;  // Of choices.
    int experts = 0;
    size_t bank_bytes = 0;
  };

  int count_touched(const Routing& routing);

  bool metering_ = false;
  size_t reread_bytes_ = 0;
  std::set<const Matrix*> matrices_;
  std::vector<Routing> routings_;
};

}  // namespace stretto::bench
