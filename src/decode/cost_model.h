// What passes cost on this machine at the present load, learned from the passes that the scheduler runs.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

namespace stretto {

struct Load {
  int followers = 1;   // Requests whose block size follows this model.
  int other_rows = 0;  // What the other requests add to a pass.
  int64_t keys = 0;    // The lengths of all requests, summed.
};

// Seconds as a function of a size, through the sizes that were timed lately.
class CostCurve {
 public:
  void record(int size, double seconds, int64_t step);

  // Where nothing was timed it guesses low, so that the size gets tried; but not far beyond the largest one timed.
  std::optional<double> seconds(int size, int64_t step) const;
  bool has_timed_up_to(int size, int64_t step) const;

 private:
  struct Point {
    int size = 0;
    std::array<double, 4> samples{};
    int count = 0;
    int64_t step = 0;

    double seconds() const;
    bool fresh(int64_t now) const;
  };

  std::map<int, Point> points_;
};

class CostModel {
 public:
  // Each step of the scheduler begins with this.
  void begin_step(const Load& load);
  void record_pass(int rows, double seconds);
  void record_drafting(int drafts, double seconds);

  int64_t step() const { return step_; }

  // Whether the plain pass, which everything is compared with, has been timed at this load.
  bool knows_plain_pass() const;

  // For a step in which every follower runs this many rows of the target, or has this many drafts made by the draft
  // model. Nothing means that it is too far from anything timed to try yet.
  std::optional<double> pass_seconds(int rows) const;
  std::optional<double> drafting_seconds(int drafts) const;

 private:
  struct Curves {
    CostCurve pass;
    CostCurve drafting;
  };

  Load load_;
  int64_t step_ = 0;
  std::map<std::pair<int, int>, Curves> curves_;  // By the magnitudes of the followers and of the keys.
  Curves* current_ = &curves_[{}];
};

}  // namespace stretto
