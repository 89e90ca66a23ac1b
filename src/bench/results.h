// What the sections measure. Times are in seconds.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "bench/meter.h"
#include "stretto/bench.h"

namespace stretto::bench {

struct PassTime {
  std::string denoiser;  // "standard", "turbo" or "compact"; empty for a causal pass.
  int context = 0;
  int rows = 0;
  double seconds = 0;
  Traffic traffic;
  size_t key_bytes = 0;  // Of the context's keys and values that it sees.
};

struct PrefillTime {
  int tokens = 0;
  double seconds = 0;
};

// One step of all requests together.
struct RoundTimes {
  int requests = 0;
  int context = 0;
  int block = 0;
  double plain = 0;
  double round = 0;  // With the whole block, and most drafts accepted.

  // With the drafter's own drafts; 0 where it makes no trees.
  double chain = 0;
  double tree = 0;
};

// Rates are tokens per second, of all requests together.
struct PolicyRates {
  int requests = 0;
  int context = 0;
  double acceptance = 0;
  double plain = 0;
  int best_block = 0;  // 0 if none was near enough to plain decoding to be run.
  double fixed = 0;
  double automatic = 0;
  double automatic_drafts = 0;  // A round, on average.
};

struct MethodRate {
  std::string method;
  int64_t tokens = 0;
  double tokens_per_pass = 0;
  double tokens_per_second = 0;
};

struct MemoryUse {
  size_t weights = 0;
  size_t cache = 0;  // The most that was in use, as is the total.
  size_t total = 0;
};

struct Results {
  std::string model;
  std::string device;
  int layers = 0;
  uint64_t parameters = 0;
  double read_bandwidth = 0;  // Bytes per second.
  MemoryUse memory;

  std::vector<PassTime> passes;
  std::vector<PrefillTime> prefills;
  std::vector<PassTime> steps;
  std::vector<RoundTimes> rounds;
  std::vector<PolicyRates> policies;
  std::vector<MethodRate> methods;
};

BenchReport make_report(const BenchOptions& options, const Results& results);

}  // namespace stretto::bench
