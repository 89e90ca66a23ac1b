// What passes cost on this machine at the present load, learned from the passes that the scheduler runs.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

namespace stretto {

struct Load {
  int auto_requests = 1;  // Requests whose block size follows this model.
  int other_rows = 0;     // What the other requests add to a pass.
  int64_t kv_tokens = 0;  // The lengths of all requests, summed.
};

// Seconds as a function of a size, through the sizes that were timed.
class CostCurve {
 public:
  void record(int size, double seconds, int64_t step);

  // Starts a curve for a new load from that of a neighbouring one. The first timings shift all of it.
  void borrow(const CostCurve& other);

  // Where a timing is missing, scant or old it guesses low, so that the size gets tried; but it does not guess far
  // beyond the largest size timed.
  std::optional<double> seconds(int size, int64_t step) const;

  bool empty() const { return points_.empty(); }

 private:
  struct Point {
    int size = 0;
    double seconds = 0;                // What the samples show; without any, a guess borrowed from another load.
    std::array<double, 32> samples{};  // The latest, and more than a busy moment of the machine can spoil.
    int64_t count = 0;
    int64_t step = 0;

    void add(double sample, double guess);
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
};

class CostModel {
 public:
  // Each step of the scheduler begins with this.
  void begin_step(const Load& load);
  void record_pass(int rows, double seconds);
  void record_drafting(int drafts, double seconds);

  int64_t step() const { return step_; }
  bool has_timings() const { return !current_->pass.empty(); }

  // For a step in which every follower runs this many rows of the target, or has this many drafts made by the draft
  // model. Nothing means that it is too far from anything timed to try yet.
  std::optional<double> pass_seconds(int rows) const;
  std::optional<double> drafting_seconds(int drafts) const;

  // Followers pool what they have seen of each kind of draft, and read the last step's sum.
  void share(int kind, const Acceptance& seen);
  Acceptance pooled(int kind) const;

 private:
  struct Curves {
    CostCurve pass;
    CostCurve drafting;
  };

  struct Pool {
    Acceptance last;
    Acceptance growing;
  };

  Load load_;
  int64_t step_ = 0;
  std::map<std::pair<int, int>, Curves> curves_;  // By the magnitudes of the auto_requests and of the keys.
  Curves* current_ = &curves_[{}];
  std::map<int, Pool> pools_;
};

}  // namespace stretto
