#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"

namespace stretto::jinja {
namespace {

[[noreturn]] void refuse_overflow() { reject("an integer does not fit in 64 bits"); }

[[noreturn]] void refuse_pair(std::string_view verb, const Value& left, const Value& right) {
  if (left.is_undefined()) left.refuse({});
  if (right.is_undefined()) right.refuse({});
  reject("cannot {} {} and {}", verb, left.type_name(), right.type_name());
}

int64_t integer_arithmetic(Operator operation, int64_t left, int64_t right) {
  int64_t result = 1;
  bool overflow = false;
  switch (operation) {
    case Operator::kAdd: overflow = __builtin_add_overflow(left, right, &result); break;
    case Operator::kSubtract: overflow = __builtin_sub_overflow(left, right, &result); break;
    case Operator::kMultiply: overflow = __builtin_mul_overflow(left, right, &result); break;
    case Operator::kPower:
      for (; right > 0 && !overflow; right /= 2) {
        if (right % 2 == 1) overflow = __builtin_mul_overflow(result, left, &result);
        if (right > 1) overflow |= __builtin_mul_overflow(left, left, &left);
      }
      break;
    default: {
      if (right == -1) return operation == Operator::kModulo ? 0 : integer_arithmetic(Operator::kSubtract, 0, left);
      const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
      result = operation == Operator::kModulo ? left % right + (rounded_up ? right : 0) : left / right - rounded_up;
    }
  }
  if (overflow) refuse_overflow();
  return result;
}

double float_arithmetic(Operator operation, double left, double right) {
  switch (operation) {
    case Operator::kAdd: return left + right;
    case Operator::kSubtract: return left - right;
    case Operator::kMultiply: return left * right;
    case Operator::kDivide: return left / right;
    case Operator::kPower: return std::pow(left, right);
    default: {
      double remainder = std::fmod(left, right);
      if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
      return operation == Operator::kModulo ? std::copysign(remainder, right) : std::round((left - remainder) / right);
    }
  }
}

Value arithmetic(Operator operation, const Value& left, const Value& right) {
  if (!left.is_number() || !right.is_number()) refuse_pair("calculate with", left, right);
  const bool divides = operation >= Operator::kDivide && operation <= Operator::kModulo;
  const bool inverts = operation == Operator::kPower && right.real() < 0;
  if ((divides && right.real() == 0) || (inverts && left.real() == 0)) reject("division by zero");
  if (left.is_integral() && right.is_integral() && operation != Operator::kDivide && !inverts) {
    return Value::of_int(integer_arithmetic(operation, left.integer(), right.integer()));
  }
  return Value::of_float(float_arithmetic(operation, left.real(), right.real()));
}

bool is_list_or_tuple(const Value& value) { return value.kind() == Kind::kList || value.kind() == Kind::kTuple; }

Text concatenate(Arena& arena, Text left, const Text& right) {
  if (left.empty()) return right;
  left.append(arena, right);
  return left;
}

Value add(Arena& arena, const Value& left, const Value& right) {
  if (left.is_string() && right.is_string()) {
    if (left.kind() == right.kind()) return {concatenate(arena, left.text(), right.text()), left.kind()};
    // Jinja escapes what is added to a safe string even when autoescaping is off.
    const auto safe = [&](const Value& v) {
      return v.kind() == Kind::kMarkup ? v.text() : escape_html(arena, v.text());
    };
    return {concatenate(arena, safe(left), safe(right)), Kind::kMarkup};
  }
  if (is_list_or_tuple(left) && left.kind() == right.kind()) {
    List items = left.list();
    for (const Value& item : right.list()) items.append(arena, item);
    return {items, left.kind()};
  }
  if (!left.is_number() || !right.is_number()) refuse_pair("add", left, right);
  return arithmetic(Operator::kAdd, left, right);
}

Value multiply(Arena& arena, const Value& left, const Value& right) {
  if (left.is_integral() && !right.is_number()) return multiply(arena, right, left);
  if (left.is_string()) return repeat(arena, left.text(), right.integer());
  if (!is_list_or_tuple(left)) return arithmetic(Operator::kMultiply, left, right);
  List items;
  for (int64_t i = 0; i < right.integer() && !left.list().empty(); ++i) {
    for (const Value& item : left.list()) items.append(arena, item);
  }
  return {items, left.kind()};
}

bool contains(Arena& arena, const Value& container, const Value& item) {
  if (container.is_dict()) return container.dict().find(item) != nullptr;
  if (container.is_string()) return container.text().find(arena, item.text().view()) != Text::kNotFound;
  for (const Value& candidate : iterate(arena, container)) {
    if (equal(arena, candidate, item)) return true;
  }
  return false;
}

Value get_by_index(Arena& arena, const Value& object, int64_t index) {
  if (object.is_sequence()) {
    const int64_t size = std::ssize(object.list());
    if (index >= -size && index < size) return object.list()[index < 0 ? index + size : index];
  } else if (object.is_string()) {
    const Text& text = object.text();
    const size_t at = text.offset_of(arena, index).value_or(text.size());
    if (at < text.size()) return text.slice(at, at + character_at(text.view(), at).size);
  }
  return Value::undefined(Text::copy(arena, strformat("item {} of a {}", index, object.type_name())).view());
}

Value get_method(Arena& arena, const Value& object, std::string_view name) {
  const Builtin method = find_method(object, name);
  return method == nullptr ? Value::undefined(name) : Value(Function{method, arena.make<Value>(object)});
}

List slice_items(Arena& arena, const List& items, const Value& start, const Value& stop, int64_t step) {
  const int64_t size = std::ssize(items);
  const int64_t lowest = step < 0 ? -1 : 0;
  const auto bound = [&](const Value& given, bool defaults_to_lowest) {
    if (given.is_none()) return defaults_to_lowest ? lowest : lowest + size;
    return std::clamp(given.integer() + (given.integer() < 0 ? size : 0), lowest, lowest + size);
  };
  const int64_t first = bound(start, step > 0);
  const int64_t last = bound(stop, step < 0);
  if (step == 1) return items.slice(first, last);
  step = std::clamp(step, -size - 1, size + 1);
  List picked = List::with_capacity(arena, std::abs((last - first) / step) + 1);
  for (int64_t i = first; step > 0 ? i < last : i > last; i += step) picked.append(arena, items[i]);
  return picked;
}

}  // namespace

Value apply(Arena& arena, Operator operation, const Value& left, const Value& right) {
  switch (operation) {
    case Operator::kAdd: return add(arena, left, right);
    case Operator::kMultiply: return multiply(arena, left, right);
    case Operator::kModulo:
      return left.is_string() ? format_percent(arena, left.text(), right) : arithmetic(operation, left, right);
    case Operator::kConcatenate: return concatenate(arena, to_text(arena, left), to_text(arena, right));
    case Operator::kEqual: return Value::of_bool(equal(arena, left, right));
    case Operator::kNotEqual: return Value::of_bool(!equal(arena, left, right));
    case Operator::kLess: return Value::of_bool(less(arena, left, right));
    case Operator::kGreater: return Value::of_bool(less(arena, right, left));
    case Operator::kLessOrEqual: return Value::of_bool(less(arena, left, right) || equal(arena, left, right));
    case Operator::kGreaterOrEqual: return Value::of_bool(less(arena, right, left) || equal(arena, left, right));
    case Operator::kIn: return Value::of_bool(contains(arena, right, left));
    case Operator::kNotIn: return Value::of_bool(!contains(arena, right, left));
    default: return arithmetic(operation, left, right);
  }
}

Value negate(const Value& number) {
  if (!number.is_integral()) return Value::of_float(-number.real());
  return Value::of_int(integer_arithmetic(Operator::kSubtract, 0, number.integer()));
}

int64_t truncate_to_integer(const Value& number) {
  if (number.is_integral()) return number.integer();
  if (!(std::abs(number.real()) < 0x1p63)) refuse_overflow();
  return static_cast<int64_t>(number.real());
}

bool less(Arena& arena, const Value& left, const Value& right) {
  const Arena::Level level(arena);
  if (left.is_integral() && right.is_integral()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.real() < right.real();
  if (left.is_string() && right.is_string()) {
    arena.spend_bytes(std::min(left.text().size(), right.text().size()));
    return left.text().view() < right.text().view();
  }
  if (!is_list_or_tuple(left) || left.kind() != right.kind()) refuse_pair("compare", left, right);
  for (size_t i = 0; i < std::min(left.list().size(), right.list().size()); ++i) {
    if (!equal(arena, left.list()[i], right.list()[i])) return less(arena, left.list()[i], right.list()[i]);
  }
  return left.list().size() < right.list().size();
}

std::vector<size_t> sorted_order(Arena& arena, const List& keys, bool descending) {
  // Merging stays within bounds even when the keys have no consistent order, as with NaN; std::stable_sort need not.
  std::vector<size_t> order(keys.size());
  std::vector<size_t> merged(keys.size());
  std::iota(order.begin(), order.end(), 0);
  const auto precedes = [&](size_t a, size_t b) {
    return less(arena, keys[descending ? b : a], keys[descending ? a : b]);
  };
  for (size_t run = 1; run < order.size(); run *= 2) {
    const auto at = [&](size_t index) { return order.begin() + std::min(index, order.size()); };
    for (size_t i = 0; i < order.size(); i += 2 * run) {
      std::merge(at(i), at(i + run), at(i + run), at(i + 2 * run), merged.begin() + i, precedes);
    }
    order.swap(merged);
  }
  return order;
}

Value get_attribute(Arena& arena, const Value& object, std::string_view name) {
  if (object.is_undefined()) object.refuse({});
  if (const Value method = get_method(arena, object, name); !method.is_undefined()) return method;
  const Value* item = object.is_dict() || object.kind() == Kind::kNamespace ? object.dict().find(name) : nullptr;
  return item != nullptr ? *item : Value::undefined(name);
}

Value get_item(Arena& arena, const Value& object, const Value& key) {
  if (object.is_undefined()) object.refuse({});
  if ((object.is_dict() || object.kind() == Kind::kNamespace) && is_hashable(key)) {
    if (const Value* item = object.dict().find(key)) return *item;
  }
  if (key.is_string()) return get_method(arena, object, key.text().view());
  return key.is_integral() ? get_by_index(arena, object, key.integer()) : Value::undefined("item");
}

Value get_slice(Arena& arena, const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is_sequence() && !object.is_string()) object.refuse("a string or a list to slice");
  const int64_t stride = step.is_none() ? 1 : step.integer();
  if (stride == 0) reject("the step of a slice cannot be zero");
  if (object.is_sequence()) return {slice_items(arena, object.list(), start, stop, stride), object.kind()};
  const Text& text = object.text();
  if (stride == 1) {
    const auto offset = [&](const Value& index) {
      return text.offset_of(arena, index.integer()).value_or(index.integer() < 0 ? 0 : text.size());
    };
    return text.slice(start.is_none() ? 0 : offset(start), stop.is_none() ? text.size() : offset(stop));
  }
  return join_texts(arena, slice_items(arena, iterate(arena, object), start, stop, stride), Text());
}

}  // namespace stretto::jinja
