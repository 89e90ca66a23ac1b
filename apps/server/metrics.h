#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <string_view>

#include "stretto/engine.h"

namespace stretto::server {

// What /metrics reports. Any thread may call any function.
class Metrics {
 public:
  using Seconds = std::chrono::duration<double>;

  Metrics();
  ~Metrics();

  void count_response(std::string_view route, int status);
  void count_first_token(Seconds since_arrival);
  void count_result(const Result& result, Seconds since_arrival);
  void count_abandoned(int choices);

  // In Prometheus's text format.
  std::string report(const EngineLoad& load) const;

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

}  // namespace stretto::server
