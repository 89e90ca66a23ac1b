#include "grammar/schema/numbers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <compare>
#include <map>
#include <string_view>
#include <utility>

#include "base/decimal.h"
#include "base/format.h"
#include "base/json.h"

namespace stretto::grammar {
namespace {

// Numbers have a limited length, so that they end and stay finite.
constexpr const char* kIntegerRule = R"("-"? ("0" | [1-9] [0-9]{0,18}))";
constexpr const char* kFractionRule = R"(("." [0-9]{1,20})? ([eE] [+\-]? [0-9]{1,2})?)";
constexpr int64_t kLargestInteger = 999'999'999'999'999'999;
constexpr int64_t kLargestNumber = 999'999'999'999'999;
constexpr int kDecimals = 6;  // Of a number in a range.
constexpr int kUnitsInOne = 1'000'000;

constexpr std::string_view kAlphabet = "-.0123456789";  // Character i is of class i + 1.

// A number as a multiple of its last decimal.
using Units = __int128;

Units magnitude(Units units) { return units < 0 ? -units : units; }

// A limit on a number's magnitude.
struct Digits {
  Digits(Units units, int decimals)
      : all(strformat("{:0{}}", units, decimals + 1)), whole(static_cast<int>(all.size()) - decimals) {}

  std::string all;  // With no point.
  int whole;        // How many come before the point.
};

// The digits so far, compared with those of both limits.
struct Prefix {
  bool negative = false;
  bool is_zero = false;
  int whole = 0;
  int decimals = -1;              // -1 before the point.
  std::array<int, 2> order = {};  // Against the least and the greatest magnitude: -1, 0 or 1.
  int remainder = 0;

  auto operator<=>(const Prefix&) const = default;  // NOLINT(modernize-use-nullptr): the implicit 0 is no pointer.
};

class RangeAutomaton {
 public:
  RangeAutomaton(Units first, Units last, int decimals, int multiple)
      : decimals_(decimals),
        multiple_(multiple),
        has_sign_{last >= 0, first < 0},
        limits_{{{Digits(first > 0 ? first : 0, decimals), Digits(magnitude(last), decimals)},
                 {Digits(std::max<Units>(-last, 1), decimals), Digits(magnitude(first), decimals)}}} {}

  Dfa build() const {
    Dfa dfa;
    for (char32_t c = 0; c <= '9' + 1; ++c)
      dfa.add_interval(c, static_cast<int>(kAlphabet.find(static_cast<char>(c)) + 1));
    std::vector<Prefix> states(1);
    std::map<Prefix, int> numbers = {{Prefix(), 0}};
    for (size_t state = 0; state < states.size(); ++state) {
      dfa.accepting.push_back(accepts(states[state]));
      dfa.next.push_back(Dfa::kDead);
      for (const char c : kAlphabet) {
        Prefix prefix = states[state];
        const bool fits = extend(prefix, c);
        if (fits && numbers.try_emplace(prefix, static_cast<int>(states.size())).second) states.push_back(prefix);
        dfa.next.push_back(fits ? numbers[prefix] : Dfa::kDead);
      }
    }
    return dfa;
  }

 private:
  static int compare(int a, int b) { return (a > b) - (a < b); }

  // A different count of digits before the point overrules what the digits themselves said.
  void end_whole_part(Prefix& prefix) const {
    for (const int side : {0, 1}) {
      if (const int order = compare(prefix.whole, limits_[prefix.negative][side].whole)) prefix.order[side] = order;
    }
    prefix.decimals = 0;
  }

  bool extend(Prefix& prefix, char c) const {
    if (c == '-') return prefix.whole == 0 && !std::exchange(prefix.negative, true);
    if (c == '.') {
      if (decimals_ == 0 || prefix.whole == 0 || prefix.decimals >= 0) return false;
      end_whole_part(prefix);
      return true;
    }
    const std::array<Digits, 2>& limits = limits_[prefix.negative];
    const bool in_fraction = prefix.decimals >= 0;
    if (in_fraction ? prefix.decimals == decimals_ : prefix.is_zero || prefix.whole == limits[1].whole) return false;
    for (const int side : {0, 1}) {
      const int index = in_fraction ? limits[side].whole + prefix.decimals : prefix.whole;
      if (prefix.order[side] == 0) {
        prefix.order[side] = in_fraction || index < limits[side].whole ? compare(c, limits[side].all[index]) : 1;
      }
    }
    prefix.is_zero = prefix.whole == 0 && c == '0';
    prefix.remainder = (prefix.remainder * 10 + c - '0') % multiple_;
    ++(in_fraction ? prefix.decimals : prefix.whole);
    return true;
  }

  bool accepts(Prefix prefix) const {
    if (!has_sign_[prefix.negative] || prefix.whole == 0 || prefix.decimals == 0 || prefix.remainder != 0) return false;
    if (prefix.decimals < 0) end_whole_part(prefix);
    while (prefix.decimals < decimals_) extend(prefix, '0');
    return prefix.order[0] >= 0 && prefix.order[1] <= 0;
  }

  int decimals_;
  int multiple_;
  std::array<bool, 2> has_sign_;                 // By `negative`, as are the limits.
  std::array<std::array<Digits, 2>, 2> limits_;  // The least and the greatest magnitude.
};

Number exactly(Units integer) {
  const auto nearest = static_cast<double>(integer);
  return {nearest, static_cast<int>(integer - static_cast<Units>(nearest))};
}

// The number nearest to one end of the range that is still within it. `inward` is 1 for the lower end, and -1 for the
// upper. A fraction is judged as the double that its reader will make of it.
Units innermost(const std::optional<Bound>& bound, int inward, bool whole) {
  const Units largest = whole ? kLargestInteger : kLargestNumber;
  const Units scale = whole ? 1 : kUnitsInOne;
  const auto is_further_in = [&](Number a, Number b) { return inward > 0 ? a > b : a < b; };
  if (!bound || is_further_in(exactly(-inward * largest), bound->value)) return -inward * largest * scale;
  if (is_further_in(bound->value, exactly(inward * largest))) return inward * largest * scale * 2;

  double whole_part = 0;
  const double fraction = std::modf(bound->value.nearest, &whole_part);
  Units units = (static_cast<Units>(whole_part) + bound->value.rest) * scale +
                std::llround(fraction * static_cast<double>(scale));
  while (true) {
    const Number read = whole ? exactly(units) : Number{parse_double(strformat("{}e-{}", units, kDecimals)).value()};
    if (is_further_in(read, bound->value) || (read == bound->value && !bound->exclusive)) return units;
    // Far from zero, many decimals are read as one double.
    units += inward * (whole ? 1 : std::max<Units>(1, magnitude(units) >> 53));
  }
}

}  // namespace

Number Number::of(const Json& number) {
  if (number.is_number_float()) return {number.get<double>()};
  return number.is_number_unsigned() ? exactly(number.get<uint64_t>()) : exactly(number.get<int64_t>());
}

bool NumberDemands::in_range(Number value) const {
  return (!low || (low->exclusive ? value > low->value : value >= low->value)) &&
         (!high || (high->exclusive ? value < high->value : value <= high->value));
}

std::optional<std::string> add_number(Rules& rules, const NumberDemands& demands) {
  if (!demands.low && !demands.high && demands.multiple == 1) {
    return rules.add(kIntegerRule) + (demands.whole ? "" : ' ' + rules.add(kFractionRule));
  }
  const int decimals = demands.whole ? 0 : kDecimals;
  const Units first = innermost(demands.low, 1, demands.whole);
  const Units last = innermost(demands.high, -1, demands.whole);
  if (first > last) return std::nullopt;
  const auto dfa = std::make_shared<Dfa>(RangeAutomaton(first, last, decimals, demands.multiple).build());
  rules.spend_parts(dfa->states() / 2);
  return rules.terminal({strformat("number {} {} {} {}", first, last, decimals, demands.multiple), dfa}, {});
}

}  // namespace stretto::grammar
