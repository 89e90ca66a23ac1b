#pragma once

#include <memory>
#include <utility>

#include "checkpoint/weights.h"

namespace stretto {

// Passes every call on to other weights. A wrapper overrides only the calls that it changes.
class ForwardingWeights : public Weights {
 public:
  explicit ForwardingWeights(std::unique_ptr<Weights> source) : source_(std::move(source)) {}

  bool has(std::string_view tensor) const override { return source_->has(tensor); }
  bool has_prefix(std::string_view prefix) const override { return source_->has_prefix(prefix); }

  WeightView matrix(const std::string& module, int rows, int cols) override {
    return convert(module, source_->matrix(module, rows, cols));
  }
  WeightView stack(const std::string& module, int count, int rows, int cols) override {
    return convert(module, source_->stack(module, count, rows, cols));
  }
  std::vector<float> floats(const std::string& tensor, const std::vector<int64_t>& shape) override {
    return source_->floats(tensor, shape);
  }
  std::vector<int64_t> integers(const std::string& tensor, int64_t size) override {
    return source_->integers(tensor, size);
  }

  void release_pages() override { source_->release_pages(); }
  void skip(const std::function<bool(std::string_view tensor)>& unused) override { source_->skip(unused); }
  void check_all_used() const override { source_->check_all_used(); }

 protected:
  // For a wrapper that treats matrices and stacks alike: what becomes of each that the source gives.
  virtual WeightView convert(const std::string& /*module*/, WeightView view) { return view; }

  Weights& source() const { return *source_; }

 private:
  std::unique_ptr<Weights> source_;
};

}  // namespace stretto
