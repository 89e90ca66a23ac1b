#include "engine/loaded_model.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/random_weights.h"
#include "models/drafters/registry.h"
#include "models/registry.h"

namespace stretto {
namespace {

constexpr size_t kActivationBytes = size_t{1} << 30;

// The share of the cache's memory that one sequence's full-attention pages may take. The rest is for sliding windows,
// recurrent states and drafters' features.
constexpr double kLongestSequenceShare = 0.8;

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

MemoryPlan plan_memory(const LoadedModel& model, const MemoryLimits& limits, size_t available) {
  const DeviceProperties& device = model.backend->properties();
  const size_t spare = available - std::min(available / 2, kActivationBytes);
  if (limits.cache_bytes > available) {
    fail("too little memory: a KV cache of {} was asked for, and {} is left", format_bytes(limits.cache_bytes),
         format_bytes(available));
  }
  MemoryPlan plan{
      .prefill_rows = device.prefill_rows,
      .max_context = model.target->traits().max_context,
      .cache_bytes = limits.cache_bytes > 0 ? limits.cache_bytes : static_cast<size_t>(spare * device.cache_share)};
  if (limits.max_context > plan.max_context) {
    reject("max_context is {}, but the model's context is {} tokens", limits.max_context, plan.max_context);
  }

  const size_t per_token = std::max<size_t>(1, model.cache_bytes_per_token(/*count_sliding=*/false));
  const auto fitting = static_cast<int64_t>(kLongestSequenceShare * plan.cache_bytes / per_token);
  const int needed = std::max(limits.max_context, std::min(plan.max_context, kPageSlots));
  if (fitting < needed) {
    fail("too little memory: a context of {} tokens needs a KV cache of {}, and {} is left for it", needed,
         format_bytes(static_cast<size_t>(needed * per_token / kLongestSequenceShare)), format_bytes(plan.cache_bytes));
  }
  plan.max_context =
      limits.max_context > 0 ? limits.max_context : static_cast<int>(std::min<int64_t>(plan.max_context, fitting));
  return plan;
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
  if (name == "int4") return WeightFormat::kAffine4;
  reject("unknown quantization '{}'; expected none, fp8, int8 or int4", name);
}

}  // namespace stretto
