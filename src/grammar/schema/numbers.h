// Rules for JSON numbers.
#pragma once

#include <compare>
#include <optional>
#include <string>

#include "base/json_fwd.h"
#include "grammar/rules.h"

namespace stretto::grammar {

// A JSON number, held exactly: a double alone would round the largest integers.
struct Number {
  static Number of(const Json& number);

  auto operator<=>(const Number&) const = default;  // NOLINT(modernize-use-nullptr): the implicit 0 is no pointer.

  double nearest;
  int rest = 0;  // What rounding an integer to `nearest` lost.
};

struct Bound {
  Number value;
  bool exclusive = false;
};

struct NumberDemands {
  bool in_range(Number value) const;

  std::optional<Bound> low;
  std::optional<Bound> high;
  bool whole = false;
  int multiple = 1;  // Above 1 only for whole numbers.
};

// An expression, or nothing if none of the numbers that a reply can spell meets the demands.
std::optional<std::string> add_number(Rules& rules, const NumberDemands& demands);

}  // namespace stretto::grammar
