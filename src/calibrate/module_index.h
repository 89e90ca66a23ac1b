// Which module each matrix of a model came from, and what calibration has made of it so far.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "calibrate/rounding.h"
#include "checkpoint/quantize/quantize.h"

namespace stretto::calibrate {

// Stands between a model and its checkpoint while the model loads. A back end is given views without names, and often
// only some rows of a module, so this tells them apart by their addresses.
class ModuleIndex final : public Weights {
 public:
  explicit ModuleIndex(std::unique_ptr<Weights> source) : source_(std::move(source)) {}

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

  WeightView matrix(const std::string& module, int rows, int cols) override {
    return add(module, source_->matrix(module, rows, cols));
  }
  WeightView stack(const std::string& module, int count, int rows, int cols) override {
    return add(module, source_->stack(module, count, rows, cols));
  }
  bool has(std::string_view tensor) const override { return source_->has(tensor); }
  bool has_prefix(std::string_view prefix) const override { return source_->has_prefix(prefix); }
  std::vector<float> floats(const std::string& tensor, const std::vector<int64_t>& shape) override {
    return source_->floats(tensor, shape);
  }
  std::vector<int64_t> integers(const std::string& tensor, int64_t size) override {
    return source_->integers(tensor, size);
  }
  void release_pages() override { source_->release_pages(); }
  void skip(const std::function<bool(std::string_view tensor)>& unused) override { source_->skip(unused); }
  void check_all_used() const override { source_->check_all_used(); }

 private:
  WeightView add(const std::string& module, WeightView view);
  std::optional<ModuleRows> locate(const WeightView& view) const;

  std::unique_ptr<Weights> source_;
  std::vector<ModuleRows> modules_;                // Those that can be quantized, in the order of loading.
  std::map<const std::byte*, size_t> by_address_;  // Of their first rows.
  CalibratedModules results_;
  uint64_t total_bytes_ = 0;
  uint64_t rounded_bytes_ = 0;
};

}  // namespace stretto::calibrate
