#include "text/reply/argument_types.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>

#include "base/json.h"
#include "text/reply/loose_json.h"

namespace stretto::reply {
namespace {

// In the order of kTypeNames.
enum JsonType : uint8_t {
  kString = 1,
  kInteger = 2,
  kFraction = 4,
  kBoolean = 8,
  kNull = 16,
  kArray = 32,
  kObject = 64,
  kAnyType = 127,
};
constexpr std::array<std::string_view, 7> kTypeNames = {"string", "integer", "number", "boolean",
                                                        "null",   "array",   "object"};

constexpr int kMaxVisits = 1000;  // References may run in circles.

unsigned type_named(const Json& name) {
  const auto* found = name.is_string() ? std::ranges::find(kTypeNames, name.get<std::string>()) : kTypeNames.end();
  if (found == kTypeNames.end()) return kAnyType;
  return *found == "number" ? kInteger | kFraction : 1U << (found - kTypeNames.begin());
}

unsigned type_of(const Json& value) {
  if (!value.is_number()) return type_named(value.type_name());
  return std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
}

// Null if there is none. A loop over null runs no times, and one over a string once.
const Json& member(const Json& object, std::string_view key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

class TypeFinder {
 public:
  TypeFinder(const Json& root, std::string_view text) : root_(root), text_(text) {}

  // Nothing if no schema lists the key.
  std::optional<unsigned> of_parameter(std::string_view key) {
    bool is_listed = false;
    const unsigned types = combine(root_, [&](const Json& schema) -> std::optional<unsigned> {
                             const Json& property = member(member(schema, "properties"), key);
                             is_listed |= !property.is_null();
                             return property.is_null() ? std::nullopt : std::optional(of_value(property));
                           }).value_or(kAnyType);
    return is_listed ? std::optional(types) : std::nullopt;
  }

  unsigned of_value(const Json& value_schema) {
    return combine(value_schema, [this](const Json& schema) { return own_types(schema); }).value_or(kAnyType);
  }

  bool lists_text() const { return lists_text_; }  // Whether an `enum` or `const` had the text as a string.

 private:
  using Types = std::function<std::optional<unsigned>(const Json&)>;

  unsigned own_types(const Json& schema) {
    unsigned named = 0;
    unsigned listed = 0;
    const auto list = [&](const Json& value) {
      listed |= type_of(value);
      lists_text_ |= value.is_string() && value.get_ref<const std::string&>() == text_;
    };
    for (const Json& name : member(schema, "type")) named |= type_named(name);
    for (const Json& value : member(schema, "enum")) list(value);
    if (schema.contains("const")) list(schema["const"]);
    if (named != 0 && member(schema, "nullable") == true) named |= kNull;
    return (named != 0 ? named : unsigned{kAnyType}) & (listed != 0 ? listed : unsigned{kAnyType});
  }

  const Json* target_of(const Json& reference) const {
    const std::string uri = reference.is_string() ? reference.get<std::string>() : "";
    try {
      return uri.starts_with('#') ? &root_.at(Json::json_pointer(uri.substr(1))) : nullptr;
    } catch (const Json::exception&) {
      return nullptr;
    }
  }

  // Follows `$ref`, `allOf`, `anyOf` and `oneOf`. Schemas of which `own` says nothing do not count.
  std::optional<unsigned> combine(const Json& schema, const Types& own) {
    if (!schema.is_object() || ++visits_ > kMaxVisits) return std::nullopt;
    std::optional<unsigned> types = own(schema);
    const auto narrow = [&](std::optional<unsigned> other) {
      if (other) types = types.value_or(kAnyType) & *other;
    };
    if (const Json* target = target_of(member(schema, "$ref"))) narrow(combine(*target, own));
    for (const Json& part : member(schema, "allOf")) narrow(combine(part, own));
    for (const char* keyword : {"anyOf", "oneOf"}) {
      std::optional<unsigned> any;
      for (const Json& option : member(schema, keyword)) {
        if (const std::optional<unsigned> other = combine(option, own)) any = any.value_or(0) | *other;
      }
      narrow(any);
    }
    return types;
  }

  const Json& root_;
  std::string_view text_;
  bool lists_text_ = false;
  int visits_ = 0;
};

}  // namespace

bool declares_parameter(const Json& parameters, std::string_view key) {
  return TypeFinder(parameters, "").of_parameter(key).has_value();
}

std::string typed_argument(const Json& parameters, std::string_view key, std::string_view text) {
  TypeFinder finder(parameters, text);
  const std::optional<unsigned> declared = finder.of_parameter(key);
  const unsigned types = declared ? *declared : finder.of_value(member(parameters, "additionalProperties"));
  if (types == kString || finder.lists_text()) return json_string(text);
  LooseJson reader(text);
  const std::optional<std::string> json = reader.value();
  if (!json || !reader.at_end()) return json_string(text);
  const Json value = parse_json(*json, "an argument");
  // Where a string would do, text that only resembles an object or array stays text.
  const bool is_doubtful = (types & kString) != 0 && value.is_structured() && !Json::accept(text);
  return (type_of(value) & types & ~kString) != 0 && !is_doubtful ? *json : json_string(text);
}

}  // namespace stretto::reply
