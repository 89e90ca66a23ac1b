#include "engine/scheduling/memory_plan.h"

#include <algorithm>

#include "base/error.h"
#include "decode/cost_model.h"
#include "decode/method.h"
#include "models/layers/vision_tower.h"

namespace stretto {
namespace {

constexpr size_t kActivationBytes = size_t{1} << 30;
constexpr int kMinPrefillRows = 32;

// The most that a lone request of `length` tokens takes from the pool, over all its family's methods.
size_t request_bytes(const LoadedModel& model, int length, int prefill_rows) {
  const TargetTraits& target = model.target->traits();
  CachePool pool(*model.backend, 0);
  CostModel costs;
  const DecodeContext context{*model.target, model.drafter.get(), pool, costs};
  Settings settings;
  if (model.drafter) settings.speculation.kind = model.drafter->traits().kind;

  // A chunk may have to run on to the end of an image, and holds the cells of its images and of the next one.
  const VisionTower* tower = model.target->vision();
  const int image_rows = tower != nullptr ? std::min(tower->traits().max_cells, length) : 0;
  const int chunk_rows = prefill_rows + image_rows;
  const size_t image_bytes =
      tower != nullptr ? 2 * sizeof(float) * target.hidden_size * std::min(chunk_rows, length) : 0;

  size_t most = 0;
  for (const std::string_view id : target.family.methods) {
    const Method& method = find_method(id);
    // Drafts and canvases take slots beyond the end of the context.
    const int scratch_rows = std::max(method.rows_per_pass(settings, target), kMaxTreeNodes + 1);
    most = std::max(most,
                    model.target->cache_layout().peak_bytes(length + scratch_rows, std::max(chunk_rows, scratch_rows)) +
                        method.extra_bytes(settings, context, length + scratch_rows, chunk_rows));
  }
  return most + image_bytes;
}

// The pool cuts each slab into buffers of one size, and so leaves part of a slab unused for each size.
size_t usable_bytes(const LoadedModel& model, size_t cache_bytes) {
  constexpr size_t kOtherSizes = 3;  // Hidden rows of a few shapes, and a recurrent state.
  const size_t sizes = model.target->cache_layout().groups.size() +
                       (model.drafter ? model.drafter->cache_layout().groups.size() : 0) + kOtherSizes;
  return cache_bytes - sizes * CachePool::slack_bytes(cache_bytes);
}

// The longest context up to `wanted` that fits; 0 if none does.
int fitting_context(const LoadedModel& model, size_t bytes, int wanted, int prefill_rows) {
  int fits = 0;
  for (int too_long = wanted + 1; fits + 1 < too_long;) {
    const int middle = fits + (too_long - fits) / 2;
    (request_bytes(model, middle, prefill_rows) <= bytes ? fits : too_long) = middle;
  }
  return fits;
}

}  // namespace

MemoryPlan plan_memory(const LoadedModel& model, const MemoryLimits& limits, size_t available) {
  const DeviceProperties& device = model.backend->properties();
  if (limits.cache_bytes > available) {
    fail("too little memory: a KV cache of {} was asked for, and {} is left", format_bytes(limits.cache_bytes),
         format_bytes(available));
  }
  const int longest = model.target->traits().max_context;
  if (limits.max_context > longest) {
    reject("max_context is {}, but the model's context is {} tokens", limits.max_context, longest);
  }
  const size_t spare = available - std::min(available / 2, kActivationBytes);
  MemoryPlan plan{
      .prefill_rows = device.prefill_rows,
      .cache_bytes = limits.cache_bytes > 0 ? limits.cache_bytes : static_cast<size_t>(spare * device.cache_share)};

  // Sliding windows and drafters hold a whole chunk of the prompt. Where memory is short, chunks shrink first.
  const size_t usable = usable_bytes(model, plan.cache_bytes);
  const int wanted = limits.max_context > 0 ? limits.max_context : longest;
  const int best = fitting_context(model, usable, wanted, kMinPrefillRows);
  const int enough = limits.max_context > 0 ? best : best - best / 8;
  while ((plan.max_context = fitting_context(model, usable, wanted, plan.prefill_rows)) < enough) {
    plan.prefill_rows = std::max(kMinPrefillRows, plan.prefill_rows / 2);
  }

  const int needed = limits.max_context > 0 ? limits.max_context : std::min(longest, kPageSlots);
  if (plan.max_context < needed) {
    const double bytes = 1.0 * request_bytes(model, needed, kMinPrefillRows) * plan.cache_bytes / usable;
    fail("too little memory: a context of {} tokens needs a KV cache of {}, and {} is left for it", needed,
         format_bytes(static_cast<size_t>(bytes)), format_bytes(plan.cache_bytes));
  }
  return plan;
}

// As many as the device gains from, fewer where each takes many rows of a pass, and no more than the cache holds at an
// ordinary length. Admission checks each request's own memory besides.
int default_parallel(const LoadedModel& model) {
  constexpr int kLeast = 8;
  constexpr int kOrdinaryLength = 1024;
  const DeviceProperties& device = model.backend->properties();
  const TargetTraits& target = model.target->traits();
  const int by_rows = 2 * device.prefill_rows / find_method(target.family.methods.front()).rows_per_pass({}, target);
  const size_t by_memory = model.memory.cache_bytes /
                           model.target->cache_layout().bytes(std::min(kOrdinaryLength, model.memory.max_context));
  return std::max(kLeast, static_cast<int>(std::min<size_t>(std::min(device.parallel, by_rows), by_memory)));
}

}  // namespace stretto
