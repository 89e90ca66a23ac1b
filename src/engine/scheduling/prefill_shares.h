// How one pass's prefill rows are shared out between requests.
#pragma once

#include <span>
#include <vector>

namespace stretto {

struct PrefillDemand {
  int rows_left = 0;  // Of its prefill; 0 for a request that is decoding.
  int most = 0;       // The most rows that it takes in one pass, whether of a prefill or of decoding.
};

struct PrefillLimits {
  int rows = 0;        // For a pass that keeps no stream waiting.
  int mixed_rows = 0;  // For each prefill, in a pass that does.
};

// The rows for each request, which come oldest first.
//
// While any request is streaming, or is about to, the pass takes few prefill rows, so that the stream keeps its pace.
// Half of the rows go to the oldest prefill, so that a long one finishes however many others arrive. The rest go to
// those nearest their end, so that a short one gets through at once.
std::vector<int> share_prefill_rows(std::span<const PrefillDemand> demands, const PrefillLimits& limits);

}  // namespace stretto
