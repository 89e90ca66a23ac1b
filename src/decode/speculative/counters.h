#pragma once

#include <cstdint>

namespace stretto {

// The drafts of one source that were verified.
struct DraftTally {
  int64_t drafted = 0;
  int64_t accepted = 0;
};

// What speculation counts for a request's statistics.
struct DraftCounters {
  int64_t draft_rounds = 0;
  int64_t drafted = 0;          // From all sources.
  int64_t drafts_accepted = 0;  // Before any cut at a stop token.
  DraftTally from_lookup;       // Where lookup runs beside another drafter.
  DraftTally from_prediction;
};

}  // namespace stretto
