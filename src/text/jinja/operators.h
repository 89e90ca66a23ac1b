// Python's operators, and Jinja's forgiving subscripts and attributes.
#pragma once

#include <cstdint>
#include <vector>

#include "text/jinja/value.h"

namespace stretto::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

// Integers have 64 bits, and overflow is refused.
Value apply(Arena& arena, Operator operation, const Value& left, const Value& right);
Value negate(const Value& number);
int64_t truncate_to_integer(const Value& number);

bool less(Arena& arena, const Value& left, const Value& right);

// The positions of `keys` in a stable ascending or descending order.
std::vector<size_t> sorted_order(Arena& arena, const List& keys, bool descending = false);

// `object.name` prefers a method to an item, and `object[key]` an item to a method. What is missing is undefined.
Value get_attribute(Arena& arena, const Value& object, std::string_view name);
Value get_item(Arena& arena, const Value& object, const Value& key);

// A bound that is left out is none.
Value get_slice(Arena& arena, const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace stretto::jinja
