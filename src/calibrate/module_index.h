// Which module each matrix of a model came from, and what calibration has made of it so far.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "calibrate/rounding.h"
#include "checkpoint/forwarding_weights.h"
#include "checkpoint/quantize/quantize.h"

namespace stretto::calibrate {

// Stands between a model and its checkpoint while the model loads. A back end is given views without names, and often
// only some rows of a module, so this tells them apart by their addresses.
class ModuleIndex final : public ForwardingWeights {
 public:
  using ForwardingWeights::ForwardingWeights;

  // Once the model is loaded: chooses the modules that get 8 bits. `head` is the matrix that makes the logits.
  void choose_formats(const WeightView& head);

  // The view's place, if it is to have 4 bits and is not rounded yet.
  std::optional<ModuleRows> pending(const WeightView& view) const;
  void record(const ModuleRows& rows, WeightView rounded);

  // The rounded rows if there are any, or else `view`.
  WeightView current(const WeightView& view) const;

  // Of the unquantized weights that go through matmuls and are to have 4 bits.
  uint64_t pending_bytes() const { return total_bytes_ - rounded_bytes_; }
  uint64_t total_bytes() const { return total_bytes_; }

  const CalibratedModules& results() const { return results_; }

 private:
  WeightView convert(const std::string& module, WeightView view) override;
  std::optional<ModuleRows> locate(const WeightView& view) const;

  std::vector<ModuleRows> modules_;                // Those that can be quantized, in the order of loading.
  std::map<const std::byte*, size_t> by_address_;  // Of their first rows.
  CalibratedModules results_;
  uint64_t total_bytes_ = 0;
  uint64_t rounded_bytes_ = 0;
};

}  // namespace stretto::calibrate
