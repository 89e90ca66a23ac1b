// Rules for JSON numbers.
#pragma once

#include <optional>
#include <string>

#include "grammar/rules.h"

namespace stretto::grammar {

struct Bound {
  long double value;  // Holds any int64 too.
  bool exclusive = false;
};

struct NumberDemands {
  bool in_range(long double value) const;

  std::optional<Bound> low;
  std::optional<Bound> high;
  bool whole = false;
  int multiple = 1;  // Above 1 only for whole numbers.
};

// An expression, or nothing if none of the numbers that a reply can spell meets the demands.
std::optional<std::string> add_number(Rules& rules, const NumberDemands& demands);

}  // namespace stretto::grammar
