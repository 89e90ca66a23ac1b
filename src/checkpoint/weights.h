#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/weight_view.h"

namespace stretto {

// A dry run needs only the shapes and formats of matrices. With kShapes, a view's planes may be null.
enum class WeightDetail : uint8_t { kValues, kShapes };

// Where a model takes its tensors from. Every call names the shape it expects, and a missing tensor or another shape
// is an error that names the tensor.
class Weights {
 public:
  virtual ~Weights() = default;

  // Whether the files hold this tensor. Random weights hold none, but supply whatever is asked for, so a model probes
  // for the variants of a layout and falls back on the usual one.
  virtual bool has(std::string_view tensor) const = 0;
  virtual bool has_prefix(std::string_view prefix) const = 0;

  // The matrix `<module>.weight` (or `<module>` itself), with the scales and biases that its format has.
  virtual WeightView matrix(const std::string& module, int rows, int cols) = 0;

  // The same for a stack [count, rows, cols], as one matrix of count * rows rows.
  virtual WeightView stack(const std::string& module, int count, int rows, int cols) = 0;

  // A small tensor, by its full name.
  virtual std::vector<float> floats(const std::string& tensor, const std::vector<int64_t>& shape) = 0;
  virtual std::vector<int64_t> integers(const std::string& tensor, int64_t size) = 0;

  // Lets the system drop the pages of the files that were read so far, once a back end has its own copy of them.
  virtual void release_pages() = 0;

  // Marks tensors as knowingly unused.
  virtual void skip(const std::function<bool(std::string_view tensor)>& unused) = 0;

  // Throws, naming some, if tensors were neither read nor skipped.
  virtual void check_all_used() const = 0;
};

}  // namespace stretto
