// The filters of strings and numbers.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <string>

#include "base/decimal.h"
#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace stretto::jinja {
namespace {

constexpr int64_t kMaxRoundingDigits = 300;

Text self_text(const Call& call) { return to_text(call.arena, call.self); }

// A string as it is, or that many blanks.
Text indentation(Arena& arena, const Value& width) {
  return width.is_string() ? width.text() : repeat(arena, Text(" "), width.integer());
}

// The number that a string spells, white space and a plus sign aside.
std::string_view digits_of(Arena& arena, const Text& text) {
  arena.spend_bytes(text.size());
  const std::string_view digits = strip(arena, text, Side::kBoth, std::nullopt).view();
  return digits.substr(digits.starts_with('+') ? 1 : 0);
}

std::optional<int64_t> parse_integer(std::string_view digits, int base) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(number) : std::nullopt;
}

std::optional<double> as_float(Arena& arena, const Value& value) {
  if (value.is_string()) return parse_double(digits_of(arena, value.text()));
  return value.is_number() || value.is_undefined() ? std::optional(value.real()) : std::nullopt;
}

Value float_filter(const Call& call) {
  const auto [fallback] = call.bind("default");
  const std::optional<double> real = as_float(call.arena, call.self);
  return real ? Value::of_float(*real) : fallback.or_else(Value::of_float(0));
}

Value int_filter(const Call& call) {
  const auto [fallback, base] = call.bind("default", "base");
  if (call.self.is_integral()) return Value::of_int(call.self.integer());
  if (const int64_t radix = base.integer_or(10); call.self.is_string() && radix >= 2 && radix <= 36) {
    if (const auto integer = parse_integer(digits_of(call.arena, call.self.text()), radix)) {
      return Value::of_int(*integer);
    }
  }
  const std::optional<double> real = as_float(call.arena, call.self);
  if (!real || !std::isfinite(*real)) return fallback.or_else(Value::of_int(0));
  return Value::of_int(truncate_to_integer(Value::of_float(*real)));
}

Value round_filter(const Call& call) {
  const auto [precision, method] = call.bind("precision", "method");
  const int64_t digits = std::clamp(precision.integer_or(0), -kMaxRoundingDigits, kMaxRoundingDigits);
  const std::string_view direction = method.is_set() ? method.text().view() : "common";
  const double real = call.self.real();
  const double scale = std::pow(10.0, digits);
  if (direction == "ceil") return Value::of_float(std::ceil(real * scale) / scale);
  if (direction == "floor") return Value::of_float(std::floor(real * scale) / scale);
  if (direction != "common") reject("the rounding method must be common, ceil or floor");
  if (digits < 0) {
    const Value rounded = Value::of_float(std::nearbyint(real * scale) * std::pow(10.0, -digits));
    return call.self.is_integral() ? Value::of_int(truncate_to_integer(rounded)) : rounded;
  }
  if (call.self.is_integral()) return Value::of_int(call.self.integer());
  // Python rounds the exact decimal expansion, which scaling first would disturb.
  const std::string decimal = strformat("{:.{}f}", real, digits);
  return Value::of_float(parse_double(digits_of(call.arena, Text(decimal))).value_or(real));
}

Value abs_filter(const Call& call) { return std::signbit(call.only_self().real()) ? negate(call.self) : call.self; }

Value default_filter(const Call& call) {
  const auto [fallback, also_if_false] = call.bind("default_value", "boolean");
  const bool missing = call.self.is_undefined() || (also_if_false.is_true() && !call.self.is_true());
  return missing ? fallback.or_else(Text()) : call.self;
}

template <Casing kCasing>
Value case_filter(const Call& call) {
  return change_case(call.arena, to_text(call.arena, call.only_self()), kCasing);
}

Value escape(const Call& call) {
  if (call.only_self().kind() == Kind::kMarkup) return call.self;
  return {escape_html(call.arena, self_text(call)), Kind::kMarkup};
}

Value format_filter(const Call& call) {
  const Value values = call.arguments.named.empty()
                           ? Value(List::copy(call.arena, call.arguments.positional), Kind::kTuple)
                           : find_global("dict")(call);
  return format_percent(call.arena, self_text(call), values);
}

Value indent_filter(const Call& call) {
  const auto [width, first, blank] = call.bind("width", "first", "blank");
  const Text prefix = indentation(call.arena, width.or_else(Value::of_int(4)));
  Text text = call.self.text();
  text.append(call.arena, "\n");
  const List lines = split_lines(call.arena, text, false);
  Text result;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) result.append(call.arena, "\n");
    if (i == 0 ? first.is_true() : blank.is_true() || lines[i].is_true()) result.append(call.arena, prefix);
    result.append(call.arena, lines[i].text());
  }
  return result;
}

Value replace_filter(const Call& call) {
  const auto [old, replacement, limit] = call.bind("old", "new", "count");
  return replace(call.arena, self_text(call), to_text(call.arena, old.value()),
                 to_text(call.arena, replacement.value()), limit.integer_or(-1));
}

// transformers' filter, not Jinja's: it neither sorts keys nor escapes HTML.
Value to_json_filter(const Call& call) {
  const auto [ensure_ascii, indent, separators, sort_keys] =
      call.bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ensure_ascii = ensure_ascii.is_true(),
                  .sort_keys = sort_keys.is_true(),
                  .item_separator = Text(indent.is_set() ? "," : ", "),
                  .key_separator = Text(": ")};
  if (indent.is_set()) style.indent = indentation(call.arena, indent.value());
  if (separators.is_set()) {
    const List pair = iterate(call.arena, separators.value());
    if (pair.size() != 2) reject("tojson takes two separators, found {}", pair.size());
    style.item_separator = pair[0].text();
    style.key_separator = pair[1].text();
  }
  return to_json(call.arena, call.self, style);
}

Value trim(const Call& call) {
  const auto [characters] = call.bind("chars");
  return strip(call.arena, self_text(call), Side::kBoth, characters.optional_text());
}

constexpr NamedBuiltin kFilters[] = {
    {"abs", abs_filter},
    {"capitalize", case_filter<Casing::kSentence>},
    {"d", default_filter},
    {"default", default_filter},
    {"e", escape},
    {"escape", escape},
    {"float", float_filter},
    {"format", format_filter},
    {"indent", indent_filter},
    {"int", int_filter},
    {"lower", case_filter<Casing::kLower>},
    {"replace", replace_filter},
    {"round", round_filter},
    {"safe", [](const Call& call) { return Value(to_text(call.arena, call.only_self()), Kind::kMarkup); }},
    {"string", [](const Call& call) { return call.only_self().is_string() ? call.self : self_text(call); }},
    {"title", case_filter<Casing::kJinjaTitle>},
    {"tojson", to_json_filter},
    {"trim", trim},
    {"upper", case_filter<Casing::kUpper>},
};

}  // namespace

Builtin find_filter(std::string_view name) {
  const Builtin filter = find_builtin(kFilters, name);
  return filter != nullptr ? filter : find_sequence_filter(name);
}

}  // namespace stretto::jinja
