#include "models/target.h"

#include <algorithm>
#include <cstring>

#include "base/dequantize.h"
#include "base/format.h"
#include "base/log.h"
#include "checkpoint/config.h"
#include "models/layers/rope.h"
#include "runtime/loader.h"
#include "runtime/pass.h"

namespace stretto {
namespace {

// A bound on how far rounding to this format moves a row, relative to the row's length.
double rounding_error(WeightFormat format) {
  return value_bits(format) >= 16 ? 0.01 : value_bits(format) > 4 ? 0.06 : 0.25;
}

// Whether two matrices of one shape hold the same values, up to rounding if their formats differ.
bool same_values(const WeightView& a, const WeightView& b) {
  if (a.values.data == nullptr || b.values.data == nullptr) return true;  // A dry run has nothing to compare.
  const bool same_format = a.format == b.format;
  const double allowed = same_format ? 0 : rounding_error(a.format) + rounding_error(b.format);
  std::vector<float> a_row(a.cols);
  std::vector<float> b_row(a.cols);
  for (int row = 0; row < a.rows; ++row) {
    if (same_format && !is_quantized(a.format) &&
        std::memcmp(a.values.row(row), b.values.row(row), a.cols * value_bits(a.format) / 8) == 0) {
      continue;
    }
    dequantize_row(a, row, a_row);
    dequantize_row(b, row, b_row);
    float length = 0;
    float distance = 0;
    for (int col = 0; col < a.cols; ++col) {
      length += a_row[col] * a_row[col];
      distance += (a_row[col] - b_row[col]) * (a_row[col] - b_row[col]);
    }
    if (distance > allowed * allowed * length) return false;
  }
  return true;
}

}  // namespace

void Target::load_vocabulary(Loader& loader, const Config& config, const std::string& prefix, const std::string& head,
                             bool tied, const std::string& embedding) {
  traits_.vocab_size =
      traits_.vocab_size > 0 ? config.size("vocab_size", traits_.vocab_size) : config.size("vocab_size");
  traits_.max_context = read_context_length(config, traits_.max_context);
  const auto read = [&](const std::string& module) {
    return loader.weights.matrix(module, traits_.vocab_size, traits_.hidden_size);
  };

  // Of two tied tensors, a file may hold either one, or both.
  const bool has_head = loader.weights.has_prefix(head + ".");
  const bool only_head = tied && has_head && !loader.weights.has_prefix(prefix + embedding + ".");
  const WeightView table = read(only_head ? head : prefix + embedding);
  embedding_ = loader.matrix({.parts = {table}});
  if (tied && (!has_head || only_head)) return;

  const WeightView own = read(head);
  if (tied) {
    if (same_values(table, own)) return;
    warn_once(
        strformat("{} ties the head to the embedding, but {} differs from it; {} is used", config.name(), head, head));
  }
  head_ = loader.matrix({.parts = {own}});
}

void Target::write_features(Pass& pass, DeviceSpan<float* const> features, int layer, const Rows& x) const {
  if (features.size == 0) return;
  for (int i = 0; i < std::ssize(taps_); ++i) {
    if (taps_[i] == layer) pass.backend.scatter(x, features, i * x.width);
  }
}

bool Target::drops_rows_at(const Pass& pass, int layer) const {
  const bool taps_later = std::ranges::any_of(taps_, [layer](int tap) { return tap > layer; });
  return !taps_later && !traits_.routes_by_block && pass.has_rows_to_drop();
}

}  // namespace stretto
