// What passes cost on this machine at the present load, learned from the passes that the scheduler runs, and how often
// each kind of draft has been right.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

namespace stretto {

struct Load {
  int auto_requests = 1;  // Requests whose block size is chosen by this model.
  int other_rows = 0;     // What the other requests add to a pass.
  int64_t kv_tokens = 0;  // The lengths of all requests, summed.
};

// Seconds as a function of a size, such as the rows of a pass, interpolated between the sizes that were timed.
class CostCurve {
 public:
  void record(int size, double seconds, int64_t step);

  // Starts the curve of a new load as a copy of the last load's. Its first timings then shift all of the copied points.
  void start_from(const CostCurve& other);

  // Where a size has no timings, few or only old ones, the estimate is on the low side, so that a policy tries that
  // size. There is no estimate far beyond the largest size that was timed.
  std::optional<double> seconds(int size, int64_t step) const;

  bool empty() const { return points_.empty(); }

 private:
  struct Point {
    int size = 0;
    double seconds = 0;                // The least of the samples; without any, the value copied from another load.
    std::array<double, 32> samples{};  // The latest ones: enough that a busy moment of the machine cannot slow all.
    int64_t count = 0;
    int64_t step = 0;  // Of the latest sample.

    void add(double sample, double estimate);
    double optimistic_seconds(int64_t now) const;
  };

  template <class Value>
  double interpolate(int size, Value value) const;

  std::map<int, Point> points_;
  int shifts_left_ = 0;
};

// Drafts that were right, of those that were tried with all before them right.
struct Acceptance {
  double hits = 0;
  double trials = 0;

  double rate() const { return hits / trials; }

  // Adds evidence, after scaling what there was by `decay`.
  void add(const Acceptance& more, double decay = 1) {
    hits = decay * hits + more.hits;
    trials = decay * trials + more.trials;
  }
};

// What all requests together have seen of one kind of draft at one quality level (see DraftOffer).
struct DraftHistory {
  static constexpr int kConfidenceBins = 12;

  Acceptance recent;     // Over some hundred rounds. A new request starts from it.
  Acceptance last_step;  // The sum of the estimates of the requests that ran in the last step.
  Acceptance this_step;
  std::array<Acceptance, kConfidenceBins> by_confidence;  // By how sure the drafter was of the draft.
  Acceptance first_drafts;                                // Of every round since the start.
  int probe_interval = 0;                                 // In steps, of the request that probed last.
};

class CostModel {
 public:
  // Each step of the scheduler begins with this.
  void begin_step(const Load& load);
  void record_pass(int rows, double seconds);

  // The calls of one step add up to one timing.
  void record_drafting(int drafts, double seconds);

  // For a step in which the draft model also has a backlog to read, so that its time says little about drafting.
  void ignore_drafting_time() { drafting_.counts = false; }

  int64_t step() const { return step_; }
  const Load& load() const { return load_; }
  bool has_timings() const { return !current_->pass.empty(); }

  // For a step in which each of the `auto_requests` runs this many rows of the target, or has this many drafts made by
  // the draft model. Nothing means that the size is too far from anything timed to try yet.
  std::optional<double> pass_seconds(int rows) const;
  std::optional<double> drafting_seconds(int drafts) const;

  // It stays at its address.
  DraftHistory& history(int kind, int level) { return histories_[{kind, level}]; }

 private:
  struct Curves {
    CostCurve pass;
    CostCurve drafting;
  };

  struct StepDrafting {
    int drafts = 0;
    double seconds = 0;
    bool counts = true;
  };

  Load load_;
  int64_t step_ = 0;
  StepDrafting drafting_;
  std::map<std::pair<int, int>, Curves> curves_;  // By the bit widths of `auto_requests` and of `kv_tokens`.
  Curves* current_ = &curves_[{}];
  std::map<std::pair<int, int>, DraftHistory> histories_;
};

}  // namespace stretto
