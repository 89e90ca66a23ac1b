#pragma once

#include <cstdint>

namespace stretto {

// What speculation counts for a request's statistics.
struct DraftCounters {
  int64_t draft_rounds = 0;
  int64_t drafted = 0;
  int64_t drafts_accepted = 0;  // Before any cut at a stop token.
};

}  // namespace stretto
