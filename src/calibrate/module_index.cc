#include "calibrate/module_index.h"

#include <algorithm>

#include "checkpoint/quantize/quantizer.h"

namespace stretto::calibrate {
namespace {

// The share of the layers' weights that may have 8 bits. With an 8-bit head, a model of 2 to 8 billion weights then
// is just within the size of llama.cpp's Q4_K_M.
constexpr double kEightBitShare = 0.05;

// By what 8 bits gain for each weight. With grouped queries these two are small, and every query head reads them.
constexpr std::string_view kSensitiveModules[] = {".v_proj", ".k_proj"};

uint64_t bytes_of(const WeightView& view) { return view.rows * view.values.stride; }

}  // namespace

WeightView ModuleIndex::convert(const std::string& module, WeightView view) {
  if (should_quantize(module, view.cols, WeightFormat::kAffine4) &&
      by_address_.emplace(view.values.data, modules_.size()).second) {
    modules_.push_back({module, 0, view});
    results_[module] = {};
  }
  return view;
}

std::optional<ModuleRows> ModuleIndex::locate(const WeightView& view) const {
  const auto after = by_address_.upper_bound(view.values.data);
  if (after == by_address_.begin()) return std::nullopt;
  const ModuleRows& whole = modules_[std::prev(after)->second];
  if (!std::less()(view.values.data, whole.weights.values.row(whole.weights.rows))) return std::nullopt;
  return ModuleRows{whole.module, static_cast<int>((view.values.data - whole.weights.values.data) / view.values.stride),
                    view};
}

void ModuleIndex::choose_formats(const WeightView& head) {
  if (const std::optional<ModuleRows> rows = locate(head)) results_.at(rows->module).format = WeightFormat::kAffine8;
  for (const ModuleRows& module : modules_) {
    if (!is_embedding_table(module.module) && pending(module.weights)) total_bytes_ += bytes_of(module.weights);
  }

  auto allowance = static_cast<uint64_t>(kEightBitShare * static_cast<double>(total_bytes_));
  for (const std::string_view suffix : kSensitiveModules) {
    // The modules are in the order of their layers, and the earlier ones are the more sensitive.
    for (const ModuleRows& module : modules_) {
      const uint64_t bytes = bytes_of(module.weights);
      if (!module.module.ends_with(suffix) || bytes > allowance) continue;
      results_.at(module.module).format = WeightFormat::kAffine8;
      allowance -= bytes;
      total_bytes_ -= bytes;
    }
  }
}

std::optional<ModuleRows> ModuleIndex::pending(const WeightView& view) const {
  std::optional<ModuleRows> rows = locate(view);
  if (!rows) return std::nullopt;
  const CalibratedModule& result = results_.at(rows->module);
  return result.format == WeightFormat::kAffine4 && !result.rounded.contains(rows->first_row) ? rows : std::nullopt;
}

void ModuleIndex::record(const ModuleRows& rows, WeightView rounded) {
  results_.at(rows.module).rounded[rows.first_row] = std::move(rounded);
  rounded_bytes_ = std::min(rounded_bytes_ + bytes_of(rows.weights), total_bytes_);
}

WeightView ModuleIndex::current(const WeightView& view) const {
  const std::optional<ModuleRows> rows = locate(view);
  if (!rows) return view;
  const std::map<int, WeightView>& rounded = results_.at(rows->module).rounded;
  const auto found = rounded.find(rows->first_row);
  return found != rounded.end() && found->second.rows == view.rows ? found->second : view;
}

}  // namespace stretto::calibrate
