// The methods of strings, lists and dictionaries. As in Jinja's immutable sandbox, none changes its object.
#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"

namespace stretto::jinja {
namespace {

template <Side kSide>
Value strip_method(const Call& call) {
  const auto [characters] = call.bind("chars");
  return strip(call.arena, call.self.text(), kSide, characters.optional_text());
}

template <Side kFrom>
Value split_method(const Call& call) {
  const auto [separator, limit] = call.bind("sep", "maxsplit");
  return split(call.arena, call.self.text(), kFrom, separator.optional_text(), limit.integer_or(-1));
}

template <Side kFrom>
Value partition(const Call& call) {
  const auto [separator] = call.bind("sep");
  const Text& text = call.self.text();
  const List parts = split(call.arena, text, kFrom, separator.text(), 1);
  const size_t begin = parts.size() == 2 || kFrom == Side::kLeft ? parts[0].text().size() : 0;
  const size_t end = begin + (parts.size() == 2 ? separator.text().size() : 0);
  const std::array<Value, 3> pieces = {text.slice(0, begin), text.slice(begin, end), text.from(end)};
  return {List::copy(call.arena, pieces), Kind::kTuple};
}

template <Casing kCasing>
Value case_method(const Call& call) {
  return change_case(call.arena, call.only_self().text(), kCasing);
}

template <Casing kCasing>
Value is_in_case(const Call& call) {
  return Value::of_bool(is_all_in_case(call.arena, call.only_self().text(), kCasing));
}

template <bool (*... kClasses)(char32_t)>
Value consists_of(const Call& call) {
  const std::string_view text = call.only_self().text().view();
  for (size_t at = 0; at < text.size();) {
    call.arena.spend(1);
    const Character character = character_at(text, at);
    if (!(kClasses(character.code_point) || ...)) return Value::of_bool(false);
    at += character.size;
  }
  return Value::of_bool(!text.empty());
}

// The part of the string that the optional `start` and `end` of a search select.
Text searched_part(const Call& call, const Parameter& start, const Parameter& end) {
  return get_slice(call.arena, call.self, start.or_else({}), end.or_else({}), {}).text();
}

bool has_affix(Arena& arena, const Text& text, Side side, const Text& affix) {
  arena.spend_bytes(affix.size());
  return side == Side::kLeft ? text.view().starts_with(affix.view()) : text.view().ends_with(affix.view());
}

template <Side kSide>
Value has_affix_method(const Call& call) {
  const auto [affix, start, end] = call.bind("affix", "start", "end");
  const Text text = searched_part(call, start, end);
  if (affix.value().kind() != Kind::kTuple) return Value::of_bool(has_affix(call.arena, text, kSide, affix.text()));
  for (const Value& candidate : affix.value().list()) {
    if (has_affix(call.arena, text, kSide, candidate.text())) return Value::of_bool(true);
  }
  return Value::of_bool(false);
}

template <Side kSide>
Value remove_affix(const Call& call) {
  const auto [affix] = call.bind("affix");
  const Text& text = call.self.text();
  if (!has_affix(call.arena, text, kSide, affix.text())) return text;
  return kSide == Side::kLeft ? text.from(affix.text().size()) : text.slice(0, text.size() - affix.text().size());
}

template <Side kFrom>
Value find(const Call& call) {
  const auto [needle, start, end] = call.bind("sub", "start", "end");
  const Text part = searched_part(call, start, end);
  const std::string_view sought = needle.text().view();
  const size_t at = kFrom == Side::kLeft ? part.find(call.arena, sought) : part.find_last(call.arena, sought);
  if (at == Text::kNotFound) return Value::of_int(-1);
  const size_t skipped = part.view().data() - call.self.text().view().data();
  return Value::of_int(call.self.text().slice(0, skipped + at).count_characters(call.arena));
}

template <Side kFrom>
Value index_in_string(const Call& call) {
  const Value position = find<kFrom>(call);
  if (position.integer() < 0) reject("substring not found");
  return position;
}

Value count_in_string(const Call& call) {
  const auto [needle, start, end] = call.bind("sub", "start", "end");
  const Text text = searched_part(call, start, end);
  if (needle.text().empty()) return Value::of_int(text.count_characters(call.arena) + 1);
  return Value::of_int(split(call.arena, text, Side::kLeft, needle.text(), -1).size() - 1);
}

Value join_method(const Call& call) {
  const auto [iterable] = call.bind("iterable");
  return join_texts(call.arena, iterate(call.arena, iterable.value()), call.self.text());
}

Value replace_method(const Call& call) {
  const auto [old, replacement, limit] = call.bind("old", "new", "count");
  return replace(call.arena, call.self.text(), old.text(), replacement.text(), limit.integer_or(-1));
}

Value split_lines_method(const Call& call) {
  const auto [keep_ends] = call.bind("keepends");
  return split_lines(call.arena, call.self.text(), keep_ends.is_true());
}

Value count_in_list(const Call& call) {
  const auto [sought] = call.bind("value");
  int64_t count = 0;
  for (const Value& item : call.self.list()) count += equal(call.arena, item, sought.value());
  return Value::of_int(count);
}

Value index_in_list(const Call& call) {
  const auto [sought] = call.bind("value");
  for (size_t i = 0; i < call.self.list().size(); ++i) {
    if (equal(call.arena, call.self.list()[i], sought.value())) return Value::of_int(i);
  }
  reject("the value is not in the list");
}

Value get(const Call& call) {
  const auto [key, fallback] = call.bind("key", "default");
  const Value* found = call.self.dict().find(key.value());
  return found != nullptr ? *found : fallback.or_else({});
}

Value values(const Call& call) {
  List values;
  for (const Dict::Entry& entry : call.only_self().dict().entries()) values.append(call.arena, entry.value);
  return {values, Kind::kDictView};
}

Value copy(const Call& call) { return call.only_self(); }

constexpr NamedBuiltin kStringMethods[] = {
    {"capitalize", case_method<Casing::kSentence>},
    {"count", count_in_string},
    {"endswith", has_affix_method<Side::kRight>},
    {"find", find<Side::kLeft>},
    {"format", [](const Call& call) -> Value { return format_braces(call.arena, call.self.text(), call.arguments); }},
    {"index", index_in_string<Side::kLeft>},
    {"isalnum", consists_of<is_letter, is_digit>},
    {"isalpha", consists_of<is_letter>},
    {"isdigit", consists_of<is_digit>},
    {"islower", is_in_case<Casing::kLower>},
    {"isspace", consists_of<is_space>},
    {"isupper", is_in_case<Casing::kUpper>},
    {"join", join_method},
    {"lower", case_method<Casing::kLower>},
    {"lstrip", strip_method<Side::kLeft>},
    {"partition", partition<Side::kLeft>},
    {"removeprefix", remove_affix<Side::kLeft>},
    {"removesuffix", remove_affix<Side::kRight>},
    {"replace", replace_method},
    {"rfind", find<Side::kRight>},
    {"rindex", index_in_string<Side::kRight>},
    {"rpartition", partition<Side::kRight>},
    {"rsplit", split_method<Side::kRight>},
    {"rstrip", strip_method<Side::kRight>},
    {"split", split_method<Side::kLeft>},
    {"splitlines", split_lines_method},
    {"startswith", has_affix_method<Side::kLeft>},
    {"strip", strip_method<Side::kBoth>},
    {"title", case_method<Casing::kPythonTitle>},
    {"upper", case_method<Casing::kUpper>},
};

constexpr NamedBuiltin kListMethods[] = {{"copy", copy}, {"count", count_in_list}, {"index", index_in_list}};

constexpr NamedBuiltin kDictMethods[] = {
    {"copy", copy},
    {"get", get},
    {"items", [](const Call& call) { return Value(pairs_of(call.arena, call.only_self().dict()), Kind::kDictView); }},
    {"keys", [](const Call& call) { return Value(iterate(call.arena, call.only_self()), Kind::kDictView); }},
    {"values", values},
};

}  // namespace

Builtin find_method(const Value& object, std::string_view name) {
  if (object.is_dict()) return find_builtin(kDictMethods, name);
  if (object.is_string()) return find_builtin(kStringMethods, name);
  return object.is_sequence() ? find_builtin(kListMethods, name) : nullptr;
}

}  // namespace stretto::jinja
