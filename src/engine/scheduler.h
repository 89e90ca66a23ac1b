// Continuous batching: each step packs the rows of all running requests, whatever their method, into shared passes.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <vector>

#include "cache/prefix_cache.h"
#include "decode/cost_model.h"
#include "engine/job.h"
#include "engine/loaded_model.h"
#include "runtime/runner.h"
#include "stretto/engine.h"

namespace stretto {

struct SchedulerOptions {
  int parallel = 1;
  bool prefix_cache = false;
};

// For one thread. A request that runs out of cache memory evicts the prefix cache, and then preempts the youngest
// request, which drops its caches and later reads its tokens again. Row invariance makes its result the same.
class Scheduler {
 public:
  Scheduler(LoadedModel& model, const SchedulerOptions& options);

  void add(std::shared_ptr<Job> job) { waiting_.push_back(std::move(job)); }
  bool idle() const { return waiting_.empty() && running_.empty(); }

  // A failure ends the jobs that it touches, and is not thrown.
  void step();
  void cancel_all();

  // What admission counts for a request: what it will hold some way into its reply. Counting all that it may ever need
  // would let few run at once.
  size_t expected_bytes(const Job& job) const;

  EngineLoad load() const;
  size_t prefix_cache_bytes() const { return prefix_cache_.bytes(); }

 private:
  struct Running {
    std::shared_ptr<Job> job;
    std::unique_ptr<Decoder> decoder;  // Null once it has ended or been preempted.
    Plan plan;
    std::vector<int> snapshots;  // Lengths at which its caches are still to be stored, ascending.
  };

  enum class Phase { kDrafter, kTarget };

  void drop_cancelled();
  void admit();
  void start(Running& entry);
  void begin_costing();
  void run(Phase phase);
  void plan(Running& entry, Phase phase, int prefill_rows);
  bool make_room();
  void take(Running& entry, std::span<const Score> scores, Phase phase);
  void catch_drafter_up(Running& entry);
  void store_snapshots(Running& entry);
  void store(const Running& entry, int limit);
  void end(Running& entry, const std::exception_ptr& error);

  SchedulerOptions options_;
  int prefill_rows_;
  CachePool pool_;
  CostModel costs_;
  DecodeContext context_;
  Runner runner_;
  PrefixCache prefix_cache_;
  std::deque<std::shared_ptr<Job>> waiting_;
  std::list<Running> running_;  // The oldest first.

  bool short_of_memory_ = false;  // Nothing is admitted until a request ends.
  int other_rows_ = 0;            // In the last pass, of requests that do not follow the costs.
  uint64_t passes_ = 0;
  uint64_t preemptions_ = 0;
  std::vector<Running*> planned_;
  std::vector<const Plan*> plans_;
};

}  // namespace stretto
