#include "grammar/schema/demands.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "grammar/regex/regex.h"

namespace stretto::grammar {
namespace {

struct Named {
  std::string_view name;
  unsigned types;
};

constexpr Named kTypes[] = {{"object", kObject}, {"array", kArray},     {"string", kString}, {"integer", kInteger},
                            {"number", kNumber}, {"boolean", kBoolean}, {"null", kNull},     {"any", kAnyType}};

// The keywords that are read from `Demands::schemas`, with the types that each is about.
// clang-format off
constexpr Named kOwnKeywords[] = {
  {"enum", 0}, {"const", 0}, {"anyOf", 0}, {"oneOf", 0}, {"if", 0},
  {"properties", kObject}, {"patternProperties", kObject}, {"additionalProperties", kObject}, {"propertyNames", kObject},
  {"minProperties", kObject}, {"maxProperties", kObject},
  {"dependencies", kObject}, {"dependentRequired", kObject}, {"dependentSchemas", kObject},
  {"items", kArray}, {"prefixItems", kArray}, {"additionalItems", kArray}, {"minItems", kArray}, {"maxItems", kArray},
  {"uniqueItems", kArray},
  {"pattern", kString}, {"format", kString}, {"minLength", kString}, {"maxLength", kString},
  {"minimum", kNumber}, {"maximum", kNumber}, {"exclusiveMinimum", kNumber}, {"exclusiveMaximum", kNumber},
  {"multipleOf", kNumber}};
// clang-format on

constexpr std::string_view kUnenforceable[] = {"contains", "unevaluatedProperties", "unevaluatedItems", "$dynamicRef",
                                               "$recursiveRef"};

const Named* find_named(std::span<const Named> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Named::name);
  return found == table.end() ? nullptr : &*found;
}

unsigned read_types(const Json& names) {
  unsigned types = 0;
  for (const Json& name : names) {  // A string yields itself.
    const Named* type = name.is_string() ? find_named(kTypes, name.get_ref<const std::string&>()) : nullptr;
    if (type == nullptr) reject("type must name object, array, string, integer, number, boolean or null");
    types |= type->types;
  }
  return types;
}

// What the keyword's value should be, if it is not that.
const char* expected_form(std::string_view keyword, const Json& value) {
  const auto unless = [](bool fits, const char* form) { return fits ? nullptr : form; };
  if (keyword == "multipleOf") return unless(value.is_number() && value > 0, "a number above 0");
  if (keyword == "minimum" || keyword == "maximum") return unless(value.is_number(), "a number");
  if (keyword.starts_with("exclusive")) return unless(value.is_number() || value.is_boolean(), "a number");
  if (keyword.starts_with("min") || keyword.starts_with("max")) {
    return unless(type_of(value) == kInteger && value >= 0, "a whole number from 0");
  }
  if (keyword.ends_with("Of") || keyword == "enum" || keyword == "prefixItems")
    return unless(value.is_array(), "a list");
  if (keyword == "pattern" || keyword == "format") return unless(value.is_string(), "a string");
  const bool is_map = keyword == "properties" || keyword == "patternProperties" || keyword.starts_with("depend");
  return unless(!is_map || value.is_object(), "an object");
}

void require(const Json& names, Demands& demands) {
  for (const Json& name : names) {
    if (!name.is_string()) reject("required must be a list of strings");
    demands.required.insert(name.get_ref<const std::string&>());
    demands.implied_types |= kObject;
  }
}

// Draft 4 lists a tuple's schemas in `items`.
const Json* tuple_of(const Json& schema) {
  const Json* items = find_keyword(schema, "items");
  return items != nullptr && items->is_array() ? items : find_keyword(schema, "prefixItems");
}

// `inward` is 1 for a lower bound, and -1 for an upper one. In draft 4, the exclusive keyword is a flag on the other.
void tighten(std::optional<Bound>& bound, const Json& schema, const char* inclusive, const char* exclusive,
             int inward) {
  const Json* flag = find_keyword(schema, exclusive);
  for (const char* keyword : {inclusive, exclusive}) {
    const Json* limit = find_keyword(schema, keyword);
    if (limit == nullptr || !limit->is_number()) continue;
    const Bound given{Number::of(*limit), keyword == exclusive || (flag != nullptr && *flag == true)};
    if (!bound || (given.value == bound->value ? given.exclusive : (given.value > bound->value) == (inward > 0))) {
      bound = given;
    }
  }
}

// Unlike ==, it does not mind the order of keys.
bool same_value(const Json& a, const Json& b) {
  if (a.is_array() && b.is_array()) return std::equal(a.begin(), a.end(), b.begin(), b.end(), same_value);
  if (!a.is_object() || !b.is_object()) return a == b;
  return a.size() == b.size() && std::ranges::all_of(a.get_ref<const Json::object_t&>(), [&](const auto& member) {
           return b.contains(member.first) && same_value(member.second, b.at(member.first));
         });
}

bool within(size_t size, const Counts& counts) {
  return size >= static_cast<size_t>(counts.least) && size <= static_cast<size_t>(counts.most);
}

}  // namespace

unsigned type_of(const Json& value) {
  if (value.is_number()) return std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  return read_types(value.type_name());
}

const Json* find_keyword(const Json& schema, std::string_view keyword) {
  const auto found = schema.find(keyword);
  return found == schema.end() ? nullptr : &*found;
}

std::vector<const Json*> Demands::values_of(std::string_view keyword) const {
  std::vector<const Json*> values;
  for (const Json* schema : schemas) {
    if (const Json* value = find_keyword(*schema, keyword)) values.push_back(value);
  }
  return values;
}

Counts Demands::counts(std::string_view min_keyword, std::string_view max_keyword) const {
  const auto count = [](const Json* value) {
    return static_cast<int>(std::min<double>(value->get<double>(), kUnbounded));
  };
  Counts counts;
  for (const Json* value : values_of(min_keyword)) counts.least = std::max(counts.least, count(value));
  for (const Json* value : values_of(max_keyword)) counts.most = std::min(counts.most, count(value));
  return counts;
}

NumberDemands Demands::range() const {
  NumberDemands range{.whole = (types & kFraction) == 0};
  for (const Json* schema : schemas) {
    tighten(range.low, *schema, "minimum", "exclusiveMinimum", 1);
    tighten(range.high, *schema, "maximum", "exclusiveMaximum", -1);
  }
  return range;
}

std::optional<std::vector<const Json*>> Demands::listed_values() const {
  if (const std::vector<const Json*> only = values_of("const"); !only.empty()) return {{only[0]}};
  const std::vector<const Json*> lists = values_of("enum");
  if (lists.empty()) return std::nullopt;
  std::vector<const Json*> values;
  for (const Json& value : *lists[0]) values.push_back(&value);
  return values;
}

void SchemaReader::cannot_enforce(const std::string& message) const {
  if (strict_) reject("{}", message);
}

const Json& SchemaReader::keep(Json schema) { return *kept_.emplace_back(std::make_shared<Json>(std::move(schema))); }

Demands SchemaReader::read(const Json& schema, Demands demands) {
  rules_.spend_parts((demands.schemas.size() + demands.required.size() + demands.excluded.size()) / 8);
  merge(schema, demands, 0);
  return demands;
}

void SchemaReader::merge(const Json& schema, Demands& demands, int depth) {
  if (depth > kMaxSchemaDepth || &schema == branching_schema_) {
    reject("$ref leads back to itself outside any object or array, or through more than {} others", kMaxSchemaDepth);
  }
  rules_.spend_parts(schema.size());
  if (schema.is_boolean()) {
    if (schema == false) demands.types = 0;
    return;
  }
  if (!schema.is_object()) {
    return cannot_enforce(strformat("a schema must be an object or a boolean, not {}", schema.type_name()));
  }
  if (std::ranges::count(demands.schemas, &schema) > 0) return;
  for (const auto& [keyword, value] : schema.get_ref<const Json::object_t&>())
    merge_keyword(schema, keyword, value, demands);
  if (const Json* uri = find_keyword(schema, "$ref")) {
    if (const Json* target = references_.resolve(schema)) {
      merge(*target, demands, depth + 1);
    } else {
      cannot_enforce(strformat("$ref {} does not point into this schema", dump_json(*uri).substr(0, 80)));
    }
  }
  if (const Json* parts = find_keyword(schema, "allOf")) {
    if (!parts->is_array()) reject("allOf must be a list");
    for (const Json& part : *parts) merge(part, demands, depth + 1);
  }
}

void SchemaReader::merge_keyword(const Json& schema, const std::string& keyword, const Json& value, Demands& demands) {
  if (keyword == "type") demands.types &= read_types(value);
  if (keyword == "not") demands.excluded.push_back(&value);
  if (keyword == "required" && !value.is_boolean()) require(value, demands);  // Draft 3's flag is an annotation now.
  if (std::ranges::count(kUnenforceable, keyword) > 0 && value != true) cannot_enforce(keyword + " cannot be enforced");
  const Named* own = find_named(kOwnKeywords, keyword);
  if (own == nullptr) return;
  if (const char* form = expected_form(keyword, value)) reject("{} must be {}", keyword, form);
  if (demands.schemas.empty() || demands.schemas.back() != &schema) demands.schemas.push_back(&schema);
  demands.implied_types |= own->types;
  if (keyword == "anyOf" || keyword == "oneOf" || keyword == "if") demands.branchings.push_back({&schema, keyword});
  if (!keyword.starts_with("depend")) return;
  for (const auto& [key, demand] : value.get_ref<const Json::object_t&>()) {
    demands.branchings.push_back({&schema, keyword, key});
  }
}

std::vector<Demands> SchemaReader::branches(Demands demands) {
  const Branching branching = demands.branchings.front();
  demands.branchings.erase(demands.branchings.begin());
  const Json& value = branching.schema->at(branching.keyword);
  if (!branching.key.empty() || branching.keyword.starts_with("depend")) {
    const Json& demand = value.at(branching.key);
    const bool names_keys = demand.is_array() || demand.is_string();
    Demands present = names_keys ? demands : read(demand, demands);
    if (names_keys) require(demand, present);
    present.required.insert(branching.key);
    demands.absent.insert(branching.key);
    return {present, demands};
  }
  if (branching.keyword == "if") {
    const Json* then = find_keyword(*branching.schema, "then");
    const Json* otherwise = find_keyword(*branching.schema, "else");
    const Demands holds = read(value, demands);
    demands.excluded.push_back(&value);
    return {then != nullptr ? read(*then, holds) : holds, otherwise != nullptr ? read(*otherwise, demands) : demands};
  }
  std::vector<Demands> branches;
  for (const Json& option : value) {
    branching_schema_ = branching.schema;
    Demands& branch = branches.emplace_back(read(option, demands));
    branching_schema_ = nullptr;
    if (branching.keyword != "oneOf" || !strict_) continue;
    for (const Json& other : value) {
      if (&other != &option) branch.excluded.push_back(&other);
    }
  }
  return branches;
}

Demands SchemaReader::members_where(const Demands& object, const std::string_view* key,
                                    const std::function<bool(const std::string& pattern)>& matches) {
  Demands demands;
  for (const Json* schema : object.schemas) {
    const Json* properties = key != nullptr ? find_keyword(*schema, "properties") : nullptr;
    const Json* listed = properties != nullptr ? find_keyword(*properties, *key) : nullptr;
    if (listed != nullptr) merge(*listed, demands, 0);
    bool is_additional = listed == nullptr;
    if (const Json* patterns = find_keyword(*schema, "patternProperties")) {
      for (const auto& [pattern, matched] : patterns->get_ref<const Json::object_t&>()) {
        if (!matches(pattern)) continue;
        merge(matched, demands, 0);
        is_additional = false;
      }
    }
    const Json* additional = find_keyword(*schema, "additionalProperties");
    if (is_additional && additional != nullptr) merge(*additional, demands, 0);
  }
  return demands;
}

Demands SchemaReader::member(const Demands& object, std::string_view key) {
  Demands demands = members_where(object, &key, [&](const std::string& pattern) { return found_in(pattern, key); });
  for (const auto& [name, schema] : object.excluded_members) {
    if (name == key) demands.excluded.push_back(schema);
  }
  if (object.absent.contains(key) || !admits(key_names(object), std::string(key))) demands.types = 0;
  return demands;
}

Demands SchemaReader::unlisted_member(const Demands& object, const std::string* pattern) {
  return members_where(object, nullptr,
                       [&](const std::string& other) { return pattern != nullptr && other == *pattern; });
}

Demands SchemaReader::key_names(const Demands& object) {
  Demands names{.types = kString};
  for (const Json* schema : object.values_of("propertyNames")) merge(*schema, names, 0);
  return names;
}

size_t SchemaReader::tuple_size(const Demands& array) {
  size_t size = 0;
  for (const Json* schema : array.schemas) {
    if (const Json* tuple = tuple_of(*schema)) size = std::max(size, tuple->size());
  }
  return size;
}

Demands SchemaReader::item(const Demands& array, size_t index) {
  Demands demands;
  for (const Json* schema : array.schemas) {
    const Json* tuple = tuple_of(*schema);
    const Json* rest = find_keyword(*schema, "items");
    if (rest != nullptr && rest->is_array()) rest = find_keyword(*schema, "additionalItems");
    const Json* own = tuple != nullptr && index < tuple->size() ? &tuple->at(index) : rest;
    if (own != nullptr) merge(*own, demands, 0);
  }
  return demands;
}

bool SchemaReader::check_pattern(const std::string& pattern) {
  const auto [entry, is_new] = checked_patterns_.try_emplace(pattern, false);
  if (!is_new) return entry->second;
  rules_.spend_parts(pattern.size());
  try {
    rules_.language("search " + pattern, [&](Terms& terms) { return read_regex(terms, pattern, Anchoring::kSearch); });
  } catch (const Error& error) {
    cannot_enforce(strformat("pattern {} cannot be enforced: {}", dump_json(pattern.substr(0, 80)), error.what()));
    return false;
  }
  return entry->second = true;
}

bool SchemaReader::found_in(const std::string& pattern, std::string_view text) {
  return !check_pattern(pattern) || rules_.language("search " + pattern, {}).dfa->matches(text);
}

// A format is not checked: its pattern covers only some valid strings, and these values were written by hand.
bool SchemaReader::admits(const Demands& demands, const Json& value, int depth) {
  if (depth > kMaxSchemaDepth) reject("the schema is nested more than {} deep, counting each $ref", kMaxSchemaDepth);
  if ((type_of(value) & demands.types) == 0) return false;
  const auto is_value = [&](const Json& other) { return same_value(value, other); };
  for (const Json* only : demands.values_of("const")) {
    if (!is_value(*only)) return false;
  }
  for (const Json* list : demands.values_of("enum")) {
    // A value that lies in the list itself needs no search.
    if (!list->empty() && !std::less()(&value, &list->front()) && !std::less()(&list->back(), &value)) continue;
    rules_.spend_parts(list->size() / 64);
    if (std::none_of(list->begin(), list->end(), is_value)) return false;
  }
  if (!demands.branchings.empty()) {
    return std::ranges::any_of(branches(demands), [&](const Demands& way) { return admits(way, value, depth + 1); });
  }
  const auto passes = [&](const Json* schema) { return admits(read(*schema), value, depth + 1); };
  return admits_parts(demands, value, depth + 1) && std::ranges::none_of(demands.excluded, passes);
}

bool SchemaReader::admits_parts(const Demands& demands, const Json& value, int depth) {
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    const auto is_found = [&](const Json* pattern) { return found_in(pattern->get_ref<const std::string&>(), text); };
    const size_t length = std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; });
    return within(length, demands.counts("minLength", "maxLength")) &&
           std::ranges::all_of(demands.values_of("pattern"), is_found);
  }
  if (value.is_number()) {
    const auto divides = [&](const Json* step) {
      return type_of(value.get<double>() / step->get<double>()) == kInteger;
    };
    return demands.range().in_range(Number::of(value)) && std::ranges::all_of(demands.values_of("multipleOf"), divides);
  }
  if (value.is_array()) {
    const bool unique =
        std::ranges::any_of(demands.values_of("uniqueItems"), [](const Json* on) { return *on == true; });
    for (size_t i = 0; i < value.size(); ++i) {
      if (!admits(item(demands, i), value[i], depth)) return false;
      for (size_t j = 0; unique && j < i; ++j) {
        rules_.spend_parts(1);
        if (same_value(value[i], value[j])) return false;
      }
    }
    return within(value.size(), demands.counts("minItems", "maxItems"));
  }
  if (!value.is_object()) return true;
  for (const auto& [key, held] : value.get_ref<const Json::object_t&>()) {
    if (!admits(member(demands, key), held, depth)) return false;
  }
  return within(value.size(), demands.counts("minProperties", "maxProperties")) &&
         std::ranges::all_of(demands.required, [&](std::string_view key) { return value.contains(key); });
}

}  // namespace stretto::grammar
