// What may follow `is`.
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace stretto::jinja {
namespace {

template <Kind... kKinds>
Value is_kind(const Call& call) {
  const Kind kind = call.only_self().kind();
  return Value::of_bool(((kind == kKinds) || ...));
}

template <bool kFlag>
Value is_boolean(const Call& call) {
  return Value::of_bool(call.only_self().kind() == Kind::kBoolean && call.self.is_true() == kFlag);
}

template <Operator kOperation>
Value compares(const Call& call) {
  const auto [other] = call.bind("other");
  return apply(call.arena, kOperation, call.self, other.value());
}

template <Casing kCasing>
Value has_casing(const Call& call) {
  return Value::of_bool(is_all_in_case(call.arena, to_text(call.arena, call.only_self()), kCasing));
}

Value has_remainder(const Call& call, const Value& divisor, int remainder) {
  return Value::of_bool(
      equal(call.arena, apply(call.arena, Operator::kModulo, call.self, divisor), Value::of_int(remainder)));
}

template <int kRemainder>
Value has_parity(const Call& call) {
  call.bind();
  return has_remainder(call, Value::of_int(2), kRemainder);
}

Value is_divisible_by(const Call& call) {
  const auto [divisor] = call.bind("num");
  return has_remainder(call, divisor.value(), 0);
}

// Values have no addresses to compare, so equal ones of one kind count as the same.
Value is_same_as(const Call& call) {
  const auto [other] = call.bind("other");
  return Value::of_bool(call.self.kind() == other.value().kind() && equal(call.arena, call.self, other.value()));
}

using enum Kind;

constexpr NamedBuiltin kTests[] = {
    {"boolean", is_kind<kBoolean>},
    {"callable", is_kind<kFunction, kMacro, kLoop, kUndefined>},
    {"defined", [](const Call& call) { return Value::of_bool(!call.only_self().is_undefined()); }},
    {"divisibleby", is_divisible_by},
    {"escaped", is_kind<kMarkup>},
    {"even", has_parity<0>},
    {"false", is_boolean<false>},
    {"float", is_kind<kFloat>},
    {"in", compares<Operator::kIn>},
    {"integer", is_kind<kInteger>},
    {"iterable", [](const Call& call) { return Value::of_bool(is_iterable(call.only_self())); }},
    {"lower", has_casing<Casing::kLower>},
    {"mapping", is_kind<kDict>},
    {"none", is_kind<kNone>},
    {"number", is_kind<kBoolean, kInteger, kFloat>},
    {"odd", has_parity<1>},
    {"sameas", is_same_as},
    {"sequence", is_kind<kString, kMarkup, kList, kTuple, kRange, kDict, kUndefined>},
    {"string", is_kind<kString, kMarkup>},
    {"true", is_boolean<true>},
    {"undefined", is_kind<kUndefined>},
    {"upper", has_casing<Casing::kUpper>},
    {"==", compares<Operator::kEqual>},
    {"eq", compares<Operator::kEqual>},
    {"equalto", compares<Operator::kEqual>},
    {"!=", compares<Operator::kNotEqual>},
    {"ne", compares<Operator::kNotEqual>},
    {"<", compares<Operator::kLess>},
    {"lt", compares<Operator::kLess>},
    {"lessthan", compares<Operator::kLess>},
    {"<=", compares<Operator::kLessOrEqual>},
    {"le", compares<Operator::kLessOrEqual>},
    {">", compares<Operator::kGreater>},
    {"gt", compares<Operator::kGreater>},
    {"greaterthan", compares<Operator::kGreater>},
    {">=", compares<Operator::kGreaterOrEqual>},
    {"ge", compares<Operator::kGreaterOrEqual>},
};

}  // namespace

Builtin find_test(std::string_view name) { return find_builtin(kTests, name); }

}  // namespace stretto::jinja
