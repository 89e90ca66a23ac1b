// Brings a model's tensors to the device.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/weights.h"

namespace stretto {

// Small F32 tensors: norm weights, biases, frequencies. An absent one converts to absent Rows.
struct DeviceFloats {
  Buffer memory;
  Rows rows;

  operator Rows() const { return rows; }
};

struct WeightTotals {
  uint64_t parameters = 0;
  uint64_t bytes = 0;
  uint64_t fp8_parameters = 0;
};

class Loader {
 public:
  // A dry run only adds up `totals`: its matrices have a shape and no contents, and its model cannot run.
  Loader(Backend& backend, Weights& weights, WeightTotals& totals, bool dry_run = false)
      : backend(backend), weights(weights), totals_(totals), dry_run_(dry_run) {}

  // The same, on other files.
  Loader reading(Weights& other) const { return {backend, other, totals_, dry_run_}; }

  Backend& backend;
  Weights& weights;

  std::unique_ptr<Matrix> matrix(const std::string& module, int rows, int cols);
  std::unique_ptr<Matrix> matrix(const MatrixSource& source);
  std::unique_ptr<ExpertBank> experts(std::span<const ExpertSource> sources);

  // `<module>.weight` plus `offset`, for a norm of this width.
  DeviceFloats norm(const std::string& module, int width, float offset = 0);
  DeviceFloats vector(const std::string& tensor, int width);
  DeviceFloats floats(std::span<const float> values, int rows = 1);
  Buffer tokens(std::span<const Token> values);
  float scalar(const std::string& tensor);

 private:
  WeightTotals measure(const MatrixSource& source) const;
  Buffer upload(std::span<const std::byte> bytes);

  WeightTotals& totals_;
  bool dry_run_;
};

}  // namespace stretto
