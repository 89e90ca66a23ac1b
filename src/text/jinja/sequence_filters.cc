// The filters of lists and dictionaries.
#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace stretto::jinja {
namespace {

// Follows a path such as "function.name" or "0".
Value follow(Arena& arena, Value item, const Value& path) {
  if (!path.is_string()) return get_item(arena, item, path);
  for (size_t begin = 0, end = 0; begin <= path.text().size(); begin = end + 1) {
    end = std::min(path.text().find(arena, ".", begin), path.text().size());
    const std::string_view name = path.text().view().substr(begin, end - begin);
    uint32_t index = 0;
    const auto [last, error] = std::from_chars(name.data(), name.data() + name.size(), index);
    const bool is_index = error == std::errc() && last == name.data() + name.size();
    item = get_item(arena, item, is_index ? Value::of_int(index) : Value(Text(name)));
  }
  return item;
}

// Each item's `attribute`, or the items themselves without one.
List project(Arena& arena, const List& items, const Parameter& attribute) {
  if (!attribute.is_set()) return items;
  List projected;
  for (const Value& item : items) projected.append(arena, follow(arena, item, attribute.value()));
  return projected;
}

List sort_keys(Arena& arena, const List& items, const Parameter& attribute, const Parameter& case_sensitive) {
  List keys;
  for (const Value& key : project(arena, items, attribute)) {
    const bool folds = key.is_string() && !case_sensitive.is_true();
    keys.append(arena, folds ? change_case(arena, key.text(), Casing::kLower) : key);
  }
  return keys;
}

List sorted(Arena& arena, const List& items, const List& keys, bool descending) {
  List result;
  for (const size_t position : sorted_order(arena, keys, descending)) result.append(arena, items[position]);
  return result;
}

// The filter or test that the positional argument at `position` names, and the arguments after it.
struct Delegate {
  Delegate(const Call& call, size_t position, Builtin (*find)(std::string_view))
      : arena(call.arena), arguments(call.arguments) {
    if (position >= arguments.positional.size()) reject("the name of a filter or test is missing");
    const std::string_view name = arguments.positional[position].text().view();
    body = find(name);
    if (body == nullptr) reject("there is no filter or test named '{}'", name);
    arena.spend(arguments.positional.size() + arguments.named.size());
    arguments.positional.erase(arguments.positional.begin(), arguments.positional.begin() + position + 1);
  }

  Value operator()(const Value& item) const {
    const Arena::Level level(arena);
    return body({arena, item, arguments});
  }

  Arena& arena;
  Arguments arguments;
  Builtin body;
};

Value map(const Call& call) {
  List results;
  if (!call.self.is_true()) return {results, Kind::kGenerator};
  if (call.arguments.positional.empty()) {
    const auto [attribute, fallback] = call.bind("attribute", "default");
    for (const Value& item : items_of(call.arena, call.self)) {
      const Value value = follow(call.arena, item, attribute.value());
      results.append(call.arena, value.is_undefined() && fallback.is_set() ? fallback.value() : value);
    }
  } else {
    const Delegate filter(call, 0, find_filter);
    for (const Value& item : items_of(call.arena, call.self)) results.append(call.arena, filter(item));
  }
  return {results, Kind::kGenerator};
}

Value select(const Call& call, bool keep_if, bool by_attribute) {
  List kept;
  if (!call.self.is_true()) return {kept, Kind::kGenerator};
  const std::vector<Value>& positional = call.arguments.positional;
  if (by_attribute && positional.empty()) reject("the name of an attribute is missing");
  const size_t test_position = by_attribute ? 1 : 0;
  std::optional<Delegate> test;
  if (positional.size() > test_position) test.emplace(call, test_position, find_test);
  for (const Value& item : items_of(call.arena, call.self)) {
    const Value subject = by_attribute ? follow(call.arena, item, positional[0]) : item;
    if ((test ? (*test)(subject) : subject).is_true() == keep_if) kept.append(call.arena, item);
  }
  return {kept, Kind::kGenerator};
}

Value sort(const Call& call) {
  const auto [reverse, case_sensitive, attribute] = call.bind("reverse", "case_sensitive", "attribute");
  const List items = items_of(call.arena, call.self);
  // Jinja wraps each key in a list, so that equal keys need not have an order.
  List keys;
  for (const Value& key : sort_keys(call.arena, items, attribute, case_sensitive)) {
    keys.append(call.arena, List::copy(call.arena, {&key, 1}));
  }
  return sorted(call.arena, items, keys, reverse.is_true());
}

Value dictsort(const Call& call) {
  const auto [case_sensitive, by, reverse] = call.bind("case_sensitive", "by", "reverse");
  const std::string_view column = by.is_set() ? by.text().view() : "key";
  if (column != "key" && column != "value") reject("dictsort sorts by 'key' or by 'value'");
  if (!call.self.is_dict()) call.self.refuse("a mapping");
  const List pairs = pairs_of(call.arena, call.self.dict());
  const Value index = Value::of_int(column == "value");
  return sorted(call.arena, pairs, sort_keys(call.arena, pairs, {"by", &index}, case_sensitive), reverse.is_true());
}

Value unique(const Call& call) {
  const auto [case_sensitive, attribute] = call.bind("case_sensitive", "attribute");
  const List items = items_of(call.arena, call.self);
  const List keys = sort_keys(call.arena, items, attribute, case_sensitive);
  Dict& seen = Dict::make(call.arena);
  List kept;
  for (size_t i = 0; i < items.size(); ++i) {
    if (seen.find(keys[i]) != nullptr) continue;
    seen.set(keys[i], {});
    kept.append(call.arena, items[i]);
  }
  return {kept, Kind::kGenerator};
}

Value extreme(const Call& call, bool largest) {
  const auto [case_sensitive, attribute] = call.bind("case_sensitive", "attribute");
  const List items = items_of(call.arena, call.self);
  if (items.empty()) return Value::undefined("extreme of an empty sequence");
  const List keys = sort_keys(call.arena, items, attribute, case_sensitive);
  size_t best = 0;
  for (size_t i = 1; i < keys.size(); ++i) {
    if (less(call.arena, keys[largest ? best : i], keys[largest ? i : best])) best = i;
  }
  return items[best];
}

Value end_item(const Call& call, Side side) {
  if (call.only_self().is_string()) return get_item(call.arena, call.self, Value::of_int(side == Side::kLeft ? 0 : -1));
  const List items = iterate(call.arena, call.self);
  if (items.empty()) return Value::undefined("item of an empty sequence");
  return items[side == Side::kLeft ? 0 : items.size() - 1];
}

Value items_filter(const Call& call) {
  if (call.only_self().is_undefined()) return {List(), Kind::kGenerator};
  if (!call.self.is_dict()) call.self.refuse("a mapping");
  return {pairs_of(call.arena, call.self.dict()), Kind::kGenerator};
}

Value join_filter(const Call& call) {
  const auto [separator, attribute] = call.bind("d", "attribute");
  List texts;
  for (const Value& item : project(call.arena, iterate(call.arena, call.self), attribute)) {
    texts.append(call.arena, to_text(call.arena, item));
  }
  return join_texts(call.arena, texts, to_text(call.arena, separator.or_else(Text())));
}

Value reverse(const Call& call) {
  if (call.only_self().is_string()) return get_slice(call.arena, call.self, {}, {}, Value::of_int(-1));
  const Value reversed = get_slice(call.arena, iterate(call.arena, call.self), {}, {}, Value::of_int(-1));
  return call.self.kind() == Kind::kGenerator ? reversed : Value(reversed.list(), Kind::kGenerator);
}

Value sum(const Call& call) {
  const auto [attribute, start] = call.bind("attribute", "start");
  Value total = start.or_else(Value::of_int(0));
  for (const Value& item : project(call.arena, items_of(call.arena, call.self), attribute)) {
    total = apply(call.arena, Operator::kAdd, total, item);
  }
  return total;
}

Value length_filter(const Call& call) { return Value::of_int(length(call.arena, call.only_self())); }

constexpr NamedBuiltin kSequenceFilters[] = {
    {"count", length_filter},
    {"dictsort", dictsort},
    {"first", [](const Call& call) { return end_item(call, Side::kLeft); }},
    {"items", items_filter},
    {"join", join_filter},
    {"last", [](const Call& call) { return end_item(call, Side::kRight); }},
    {"length", length_filter},
    {"list", [](const Call& call) -> Value { return iterate(call.arena, call.only_self()); }},
    {"map", map},
    {"max", [](const Call& call) { return extreme(call, true); }},
    {"min", [](const Call& call) { return extreme(call, false); }},
    {"reject", [](const Call& call) { return select(call, false, false); }},
    {"rejectattr", [](const Call& call) { return select(call, false, true); }},
    {"reverse", reverse},
    {"select", [](const Call& call) { return select(call, true, false); }},
    {"selectattr", [](const Call& call) { return select(call, true, true); }},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

}  // namespace

Builtin find_sequence_filter(std::string_view name) { return find_builtin(kSequenceFilters, name); }

}  // namespace stretto::jinja
