#include "stretto/bench.h"

#include <algorithm>
#include <array>

#include "backend/devices.h"
#include "base/error.h"
#include "bench/sections.h"
#include "bench/shapes.h"
#include "engine/load_options.h"
#include "engine/open_model.h"

namespace stretto {
namespace bench {
namespace {

constexpr std::array<std::string_view, 5> kSections = {"passes", "prefill", "steps", "speculation", "methods"};
constexpr int kMaxTokens = 1 << 24;
constexpr int kMaxCount = 4096;

// A request that has its first token must still be running when the last one gets its own.
constexpr int kMinReplyTokens = 16;

template <class T>
void check_each(std::string_view name, const std::vector<T>& values, T min, T max) {
  if (values.empty()) reject("{} is empty", name);
  for (const T value : values) {
    const bool in_range = value >= min && value <= max;
    if (!in_range) reject("{} is {}; expected {} to {}", name, value, min, max);
  }
}

bool wants(const std::vector<std::string>& sections, std::string_view name) {
  return std::ranges::count(sections, name) > 0;
}

void check(const BenchOptions& options) {
  if (options.shape.empty() == options.engine.model.empty()) reject("give either a model or a shape");
  if (options.shape.empty() && (options.layers > 0 || options.experts > 0)) {
    reject("layers and experts apply only to a shape");
  }
  if (!options.shape.empty() && !(options.engine.draft_model.empty() && options.engine.revision.empty())) {
    reject("a draft model or a revision applies only to a model");
  }
  const EngineOptions& engine = options.engine;
  const bool needs_files = engine.quantize == "int4-calibrated" || !engine.calibration.empty() ||
                           !engine.adapter.empty() || !engine.draft_quantize.empty();
  if (!options.shape.empty() && needs_files)
    reject("calibration, an adapter or draft_quantize applies only to a model");
  if (!options.shape.empty() && wants(options.sections, "methods")) {
    reject("the section 'methods' needs a model: random weights give no real text");
  }
  for (const std::string& section : options.sections) {
    if (std::ranges::count(kSections, section) == 0) {
      reject("unknown section '{}'; expected passes, prefill, steps, speculation or methods", section);
    }
  }
  check_each("threads", {options.engine.threads}, 0, kMaxCount);
  check_each("context", options.contexts, 1, kMaxTokens);
  check_each("rows", options.rows, 1, kMaxCount);
  check_each("prefill", {options.prefill}, 1, kMaxTokens);
  check_each("repeats", {options.repeats}, 1, kMaxCount);
  check_each("requests", options.requests, 1, kMaxCount);
  check_each("acceptance", options.acceptances, 0.0, 1.0);
  check_each("tokens", {options.tokens}, kMinReplyTokens, kMaxTokens);
}

std::vector<std::string> default_sections(const BenchOptions& options, const LoadedModel& model) {
  std::vector<std::string> sections = {model.target->traits().canvas_length > 0 ? "steps" : "passes", "prefill"};
  if (options.shape.empty()) sections.emplace_back("methods");
  return sections;
}

// Runs the sections that work below the public API, and returns all that are wanted.
std::vector<std::string> time_model(const BenchOptions& options, Results& results) {
  const EngineOptions& engine = options.engine;
  std::unique_ptr<Backend> backend = open_backend(engine.device, backend_options(engine, engine.quantize != "none"));
  const size_t free_bytes = backend->available_bytes();
  LoadedModel model;
  if (options.shape.empty()) {
    backend = nullptr;
    const ModelFiles files = fetch_model(engine, /*with_weights=*/true);
    results.model = files.name;
    model = open_model(files, engine);
  } else {
    results.model = options.shape;
    model = load_shape(std::move(backend), options, wants(options.sections, "speculation"));
  }
  results.device = model.backend->properties().description;
  results.layers = model.target->traits().layers;
  results.parameters = model.totals.parameters;
  results.memory.weights = model.totals.bytes;

  auto meter = std::make_unique<Meter>(std::move(model.backend));
  const Rig rig{options, model, *meter, free_bytes, results};
  model.backend = std::move(meter);
  std::vector<std::string> sections = options.sections.empty() ? default_sections(options, model) : options.sections;
  if (wants(sections, "passes")) time_passes(rig);
  if (wants(sections, "steps")) time_steps(rig);
  if (wants(sections, "prefill")) time_prefill(rig);
  if (wants(sections, "speculation")) time_speculation(rig);

  // Last, since its buffer would count toward the peak memory.
  rig.status("Read bandwidth");
  results.read_bandwidth = model.backend->measure_read_bandwidth();
  return sections;
}

}  // namespace
}  // namespace bench

BenchReport run_bench(const BenchOptions& options) {
  bench::check(options);
  bench::Results results;
  if (bench::wants(bench::time_model(options, results), "methods")) results.methods = bench::time_methods(options);
  return bench::make_report(options, results);
}

}  // namespace stretto
