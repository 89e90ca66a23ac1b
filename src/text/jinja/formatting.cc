#include "text/jinja/formatting.h"

#include <charconv>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace stretto::jinja {
namespace {

struct Field {
  bool align_left = false;
  bool zero_fill = false;
  uint16_t width = 0;
  std::optional<uint16_t> precision;
  char type = 's';
};

bool take(std::string_view& rest, char expected) {
  if (!rest.starts_with(expected)) return false;
  rest.remove_prefix(1);
  return true;
}

std::optional<uint16_t> take_number(std::string_view& rest) {
  uint16_t number = 0;
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), number);
  if (error != std::errc()) return std::nullopt;
  rest.remove_prefix(end - rest.data());
  return number;
}

std::string_view take_until(std::string_view& rest, char closing) {
  const size_t end = rest.find(closing);
  if (end == std::string_view::npos) reject("a format string lacks a '{}'", closing);
  return std::exchange(rest, rest.substr(end + 1)).substr(0, end);
}

// [0][width][.precision][type], which the two languages share.
Field take_field(std::string_view& rest, bool align_left, char default_type) {
  Field field{.align_left = align_left, .type = default_type};
  field.zero_fill = take(rest, '0');
  field.width = take_number(rest).value_or(0);
  if (take(rest, '.')) field.precision = take_number(rest).value_or(0);
  if (!rest.empty()) field.type = std::exchange(rest, rest.substr(1))[0];
  return field;
}

Text spell(Arena& arena, const Value& value, const Field& field) {
  const int precision = field.precision.value_or(6);
  arena.spend(precision);
  switch (field.type) {
    case 's':
    case 'r': {
      const Text text = field.type == 's' ? to_text(arena, value) : to_repr(arena, value);
      return field.precision ? text.slice(0, text.offset_of(arena, precision).value_or(text.size())) : text;
    }
    case 'd':
    case 'i': return to_text(arena, Value::of_int(truncate_to_integer(value)));
    case 'x': return Text::copy(arena, strformat("{:x}", value.integer()));
    case 'e': return Text::copy(arena, strformat("{:.{}e}", value.real(), precision));
    case 'f': return Text::copy(arena, strformat("{:.{}f}", value.real(), precision));
    case 'g': return Text::copy(arena, strformat("{:.{}g}", value.real(), precision));
    default: reject("the format type '{}' is not supported", field.type);
  }
}

void write_field(Arena& arena, Text& out, const Value& value, const Field& field) {
  Text text = spell(arena, value, field);
  const bool zeros = field.zero_fill && !field.align_left && value.is_number();
  const int64_t missing = field.width - static_cast<int64_t>(text.count_characters(arena));
  const Text padding = repeat(arena, Text(zeros ? "0" : " "), missing);
  if (zeros && text.view().starts_with('-')) {
    out.append(arena, "-");
    text = text.from(1);
  }
  out.append(arena, field.align_left ? text : padding);
  out.append(arena, field.align_left ? padding : text);
}

// Copies the pattern, of which `rest` is the end, up to the next of `specials` that is not doubled, and skips that.
// Returns false at the end of the pattern.
bool copy_literal(Arena& arena, Text& out, const Text& pattern, std::string_view& rest, std::string_view specials) {
  while (true) {
    const size_t begin = pattern.size() - rest.size();
    const size_t size = std::min(rest.find_first_of(specials), rest.size());
    const bool doubled = size + 1 < rest.size() && rest[size] == rest[size + 1];
    out.append(arena, pattern.slice(begin, begin + size + doubled));
    if (size == rest.size()) return false;
    if (!doubled && rest[size] != specials[0]) reject("a format string has a lone '{}'", rest[size]);
    rest.remove_prefix(size + 1 + doubled);
    if (!doubled) return true;
  }
}

}  // namespace

Text format_percent(Arena& arena, const Text& pattern, const Value& arguments) {
  const List values = arguments.kind() == Kind::kTuple ? arguments.list() : List::copy(arena, {&arguments, 1});
  Text out;
  size_t used = 0;
  for (std::string_view rest = pattern.view(); copy_literal(arena, out, pattern, rest, "%");) {
    std::optional<Value> value;
    if (take(rest, '(')) {
      if (const Value* found = arguments.dict().find(take_until(rest, ')'))) value = *found;
    } else if (used < values.size()) {
      value = values[used++];
    }
    if (!value) reject("a format string lacks an argument");
    const bool align_left = take(rest, '-');
    write_field(arena, out, *value, take_field(rest, align_left, '%'));
  }
  if (used < values.size() && is_hashable(arguments)) reject("a format string has too many arguments");
  return out;
}

Text format_braces(Arena& arena, const Text& pattern, const Arguments& arguments) {
  Text out;
  size_t next = 0;
  for (std::string_view rest = pattern.view(); copy_literal(arena, out, pattern, rest, "{}");) {
    const std::string_view whole = take_until(rest, '}');
    arena.spend(whole.size() + arguments.named.size());
    std::string_view name = whole.substr(0, whole.find(':'));
    std::string_view spec = whole.substr(std::min(name.size() + 1, whole.size()));
    const Value* value = arguments.find(name);
    if (value == nullptr) {
      const size_t index = name.empty() ? next++ : take_number(name).value_or(0);
      if (!name.empty() || index >= arguments.positional.size()) reject("no argument for the field {{{}}}", whole);
      value = &arguments.positional[index];
    }
    const bool align_left = take(spec, '<') || (!take(spec, '>') && !value->is_number());
    const Field field = take_field(spec, align_left, 's');
    if (!spec.empty() || (field.type == 's' && field.precision && value->is_number())) {
      reject("the format field {{{}}} is not supported", whole);
    }
    write_field(arena, out, *value, field);
  }
  return out;
}

}  // namespace stretto::jinja
