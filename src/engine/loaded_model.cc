#include "engine/loaded_model.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/random_weights.h"
#include "engine/scheduling/memory_plan.h"
#include "models/drafters/registry.h"
#include "models/registry.h"

namespace stretto {
namespace {

LoadedModel build_model(std::unique_ptr<Backend> backend, ModelSource& target, ModelSource* drafter, bool dry_run) {
  LoadedModel model{std::move(backend)};
  Loader loader(*model.backend, *target.weights, model.totals, dry_run);
  model.target = load_target(loader, target.config, target.folder);
  if (drafter != nullptr) {
    Loader draft_loader = loader.reading(*drafter->weights);
    model.drafter = load_drafter(draft_loader, drafter->config, *model.target);
    drafter->weights->check_all_used();
    target.weights->skip([](std::string_view tensor) { return tensor.starts_with("mtp."); });
  } else {
    model.drafter = load_own_drafter(loader, target.config, *model.target);
  }
  target.weights->check_all_used();
  return model;
}

}  // namespace

size_t LoadedModel::cache_bytes_per_token(bool count_sliding) const {
  size_t page_bytes = 0;
  for (const Model* model : std::initializer_list<const Model*>{target.get(), drafter.get()}) {
    if (model == nullptr) continue;
    for (const PageGroup& group : model->cache_layout().groups) {
      if (count_sliding || group.window == 0) page_bytes += group.page_bytes;
    }
  }
  return page_bytes / kPageSlots;
}

LoadedModel load_model(std::unique_ptr<Backend> backend, ModelSource& target, ModelSource* drafter,
                       const MemoryLimits& limits) {
  LoadedModel model = build_model(std::move(backend), target, drafter, /*dry_run=*/false);
  model.memory = plan_memory(model, limits, model.backend->available_bytes());
  return model;
}

LoadedModel measure_model(std::unique_ptr<Backend> backend, ModelSource& target, ModelSource* drafter) {
  return build_model(std::move(backend), target, drafter, /*dry_run=*/true);
}

LoadedModel measure_model(std::unique_ptr<Backend> backend, const Config& config, WeightFormat format) {
  LoadedModel model{std::move(backend)};
  const std::unique_ptr<Weights> weights = make_random_weights(format, 0);
  Loader loader(*model.backend, *weights, model.totals, /*dry_run=*/true);
  model.target = load_target(loader, config, {});
  return model;
}

std::optional<WeightFormat> parse_quantization(std::string_view name) {
  if (name == "none") return std::nullopt;
  if (name == "fp8") return WeightFormat::kFp8;
  if (name == "int8") return WeightFormat::kAffine8;
  if (name == "int4" || name == "int4-calibrated") return WeightFormat::kAffine4;
  reject("unknown quantization '{}'; expected none, fp8, int8, int4 or int4-calibrated", name);
}

}  // namespace stretto
