// Continuous batching: each step packs the rows of all running requests, whatever their method, into shared passes.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "decode/cost_model.h"
#include "decode/speculative/lookup/reply_store.h"
#include "engine/job.h"
#include "engine/loaded_model.h"
#include "engine/scheduling/prefill_shares.h"
#include "engine/scheduling/prefix_policy.h"
#include "runtime/runner.h"
#include "stretto/engine.h"

namespace stretto {

struct SchedulerOptions {
  int parallel = 1;
  bool prefix_cache = false;
};

// For one thread. A request that runs out of memory evicts the prefix cache, and then preempts the youngest request,
// which drops its caches and later prefills its tokens again. Row invariance makes its result the same.
class Scheduler {
 public:
  Scheduler(LoadedModel& model, const SchedulerOptions& options);

  void add(std::shared_ptr<Job> job) { waiting_.push_back(std::move(job)); }
  bool idle() const { return waiting_.empty() && running_.empty(); }

  // A failure ends the jobs that it is due to, and is not thrown.
  void step();
  void cancel_all();

  // What admission counts for a request: what it will hold some way into its reply. Counting all that it may ever need
  // would let few run at once.
  size_t expected_bytes(const Job& job) const;

  EngineLoad load() const;
  size_t prefix_cache_bytes() const { return prefixes_.bytes(); }

 private:
  struct Running {
    std::shared_ptr<Job> job;
    std::unique_ptr<Decoder> decoder;  // Null once it has ended or been preempted.
    Plan plan;
    PrefixPolicy::Snapshots snapshots;
    int prefill_rows = 0;  // Its share of this step's.
  };

  enum class Phase { kDrafter, kTarget };

  // In scheduling/admission.cc.
  void admit();
  bool waits_for_prefix(const Job& job);
  bool take_slot_from_larger_call(const Job& job, std::map<uint64_t, int>& slots_by_call);
  void start(std::shared_ptr<Job> job);

  void drop_cancelled();
  void share_rows();
  void begin_costing();
  bool run(Phase phase);
  void plan(Running& entry, Phase phase);
  void take(Running& entry, std::span<const Score> scores, Phase phase);
  void wake_readers();
  void catch_drafter_up(Running& entry);
  void recover(std::span<Running* const> affected, const std::exception_ptr& error);
  void preempt(Running& entry);
  void end(Running& entry, const std::exception_ptr& error);
  int alive() const;
  void remove_stopped();

  SchedulerOptions options_;
  PrefillLimits prefill_limits_;
  bool wakes_during_passes_;
  CachePool pool_;
  CostModel costs_;
  ReplyStore replies_;
  DecodeContext context_;
  Runner runner_;
  PrefixPolicy prefixes_;
  std::list<std::shared_ptr<Job>> waiting_;  // Preempted ones first, and then by arrival.
  std::list<Running> running_;               // The oldest first.

  int slots_;            // How many may run now. Running out of memory lowers it, and each request that ends raises it.
  int other_rows_ = 0;   // In the last pass, of requests that do not use the cost model.
  std::string failure_;  // Of the device.
  uint64_t passes_ = 0;
  uint64_t preemptions_ = 0;
  std::vector<Running*> planned_;
  std::vector<const Plan*> plans_;
  std::vector<PrefillDemand> demands_;
};

}  // namespace stretto
