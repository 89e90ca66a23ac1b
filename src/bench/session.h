// The benchmarks' way into the engine: jobs on the real scheduler, stepped by hand and timed from outside.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "bench/meter.h"
#include "bench/results.h"
#include "engine/scheduler.h"

namespace stretto::bench {

// What the sections share.
struct Rig {
  const BenchOptions& options;
  LoadedModel& model;
  Meter& meter;           // The model's back end.
  size_t free_bytes = 0;  // Of the device, before the model was loaded.
  Results& results;

  void status(const std::string& text) const;
};

using DecoderFactory = std::function<std::unique_ptr<Decoder>(const DecodeContext&, Sequence&)>;

class Session {
 public:
  // Refuses if that many requests of that many tokens do not fit.
  Session(const Rig& rig, const SchedulerOptions& options, int tokens);

  // Its prompt is `context` random tokens, which depend on `seed` alone. The sequence lasts until `clear`.
  const Sequence& add(const Settings& settings, int context, uint64_t seed, DecoderFactory make = make_decoder);

  bool idle() const { return scheduler_->idle(); }
  void prefill();  // Steps until every prompt is read.
  double step();   // Returns its seconds, and throws what a job failed with.

  // The median of `count` steps after a warm-up, or of as many as the jobs last.
  double median_step(int count);

  // Notes the memory in use, then ends and forgets the jobs.
  void clear();

 private:
  class BenchJob;

  const Rig& rig_;
  std::vector<std::shared_ptr<BenchJob>> jobs_;
  std::unique_ptr<Scheduler> scheduler_;
};

// Enough for scratch memory to grow, and for a GPU to see a pass recur and capture its graph.
inline constexpr int kWarmUpSteps = 3;

double median(std::vector<double> values);

}  // namespace stretto::bench
