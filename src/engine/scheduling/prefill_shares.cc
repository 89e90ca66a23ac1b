#include "engine/scheduling/prefill_shares.h"

#include <algorithm>

namespace stretto {

std::vector<int> share_prefill_rows(std::span<const PrefillDemand> demands, const PrefillLimits& limits) {
  std::vector<int> shares(demands.size());
  std::vector<size_t> prefills;
  int mixed_budget = 0;
  bool streams = false;
  for (size_t i = 0; i < demands.size(); ++i) {
    if (demands[i].rows_left > 0) prefills.push_back(i);
    streams |= demands[i].rows_left <= limits.mixed_rows;
    // A pass that decodes many rows is slow anyway, and can take as many again.
    mixed_budget += demands[i].rows_left > 0 ? limits.mixed_rows : demands[i].most;
  }
  if (prefills.empty()) return shares;

  int budget = streams ? std::min(limits.rows, mixed_budget) : limits.rows;
  const auto give = [&](size_t i, int offer) {
    const int rows = std::min(offer, std::min(demands[i].rows_left, demands[i].most) - shares[i]);
    shares[i] += rows;
    budget -= rows;
  };
  give(prefills.front(), (budget + 1) / 2);
  std::ranges::stable_sort(prefills, {}, [&](size_t i) { return demands[i].rows_left; });
  for (const size_t i : prefills) give(i, budget);
  return shares;
}

}  // namespace stretto
