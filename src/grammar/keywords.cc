#include "grammar/keywords.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/json.h"

namespace stretto::grammar {
namespace {

constexpr unsigned kNumber = kInteger | kFraction;
constexpr size_t kMaxProperties = 1024;

struct Named {
  std::string_view name;
  unsigned types;
};

constexpr Named kTypes[] = {{"object", kObject}, {"array", kArray},     {"string", kString}, {"integer", kInteger},
                            {"number", kNumber}, {"boolean", kBoolean}, {"null", kNull}};

// With the types that each is about.
constexpr Named kEnforced[] = {{"$ref", 0},
                               {"allOf", 0},
                               {"anyOf", 0},
                               {"oneOf", 0},
                               {"type", 0},
                               {"enum", 0},
                               {"const", 0},
                               {"properties", kObject},
                               {"required", kObject},
                               {"additionalProperties", kObject},
                               {"propertyNames", kObject},
                               {"minProperties", kObject},
                               {"maxProperties", kObject},
                               {"items", kArray},
                               {"prefixItems", kArray},
                               {"minItems", kArray},
                               {"maxItems", kArray},
                               {"pattern", kString},
                               {"format", kString},
                               {"minLength", kString},
                               {"maxLength", kString},
                               {"minimum", kNumber},
                               {"maximum", kNumber},
                               {"exclusiveMinimum", kNumber},
                               {"exclusiveMaximum", kNumber},
                               {"multipleOf", kNumber}};

constexpr std::string_view kUnenforceable[] = {"not",
                                               "if",
                                               "dependentRequired",
                                               "dependentSchemas",
                                               "dependencies",
                                               "patternProperties",
                                               "contains",
                                               "uniqueItems",
                                               "additionalItems",
                                               "unevaluatedProperties",
                                               "unevaluatedItems",
                                               "$dynamicRef",
                                               "$recursiveRef"};

const Named* find_named(std::span<const Named> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Named::name);
  return found == table.end() ? nullptr : &*found;
}

bool is_unenforceable(std::string_view keyword, const Json& value) {
  return std::ranges::count(kUnenforceable, keyword) > 0 && !(keyword == "uniqueItems" && value == false);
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

unsigned type_of(const Json& value) {
  if (value.is_number()) return std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  return read_types(value.type_name());
}

// `items` and `additionalProperties` cover what their own schema does not list, which merging would change.
void check_separable(const Json& schema, const Keywords& keywords) {
  const auto check = [&](const char* rest, const char* listed, bool listed_before) {
    if ((listed_before && schema.contains(rest)) || (keywords.find(rest) != nullptr && schema.contains(listed))) {
      reject("{} cannot be enforced when another schema for the same value has {}", rest, listed);
    }
  };
  check("additionalProperties", "properties", keywords.lists_properties);
  check("items", "prefixItems", keywords.find("prefixItems") != nullptr);
}

}  // namespace

const Json* Keywords::find(std::string_view keyword) const {
  const auto found = others.find(keyword);
  return found == others.end() ? nullptr : found->second;
}

std::optional<int> Keywords::count(std::string_view keyword) const {
  const Json* value = find(keyword);
  if (value == nullptr) return std::nullopt;
  if (type_of(*value) != kInteger || value->get<double>() < 0) reject("{} must be a whole number from 0", keyword);
  return static_cast<int>(std::min<double>(value->get<double>(), std::numeric_limits<int>::max()));
}

std::optional<std::vector<const Json*>> Keywords::listed_values() const {
  const Json* list = find("enum");
  const Json* only = find("const");
  if (list == nullptr && only == nullptr) return std::nullopt;
  std::vector<const Json*> values;
  if (list == nullptr) {
    values.push_back(only);
  } else {
    for (const Json& value : *list) {
      if (only == nullptr || value == *only) values.push_back(&value);
    }
  }
  std::erase_if(values, [this](const Json* value) { return (type_of(*value) & types) == 0; });
  return values;
}

unsigned Keywords::implied_types() const {
  unsigned implied = lists_properties || !required.empty() ? unsigned{kObject} : 0;
  for (const auto& [keyword, value] : others) implied |= find_named(kEnforced, keyword)->types;
  return implied;
}

Keywords KeywordReader::read(const Json& schema, Keywords keywords) {
  rules_.spend_parts(keywords.properties.size() + keywords.required.size());
  merge(schema, keywords, 0);
  return keywords;
}

const Json* KeywordReader::plain_reference(const Json& schema) {
  if (!schema.contains("$ref")) return nullptr;
  rules_.spend_parts(schema.size());
  for (const auto& [keyword, value] : schema.get_ref<const Json::object_t&>()) {
    const bool matters = find_named(kEnforced, keyword) != nullptr || is_unenforceable(keyword, value);
    if (keyword != "$ref" && (matters || keyword == "$id")) return nullptr;
  }
  return &resolve(schema.at("$ref"));
}

void KeywordReader::merge(const Json& schema, Keywords& keywords, int depth) {
  if (depth > kMaxSchemaDepth) reject("$ref and allOf are nested more than {} deep, or in a circle", kMaxSchemaDepth);
  rules_.spend_parts(schema.size());
  if (schema.is_boolean()) {
    if (schema == false) keywords.types = 0;
    return;
  }
  if (!schema.is_object()) reject("a schema must be an object or a boolean, not {}", schema.type_name());
  check_separable(schema, keywords);
  for (const auto& [keyword, value] : schema.get_ref<const Json::object_t&>()) {
    if (is_unenforceable(keyword, value)) reject("{} cannot be enforced", keyword);
    if (keyword == "$id" && &schema != &root_) reject("$id cannot be enforced below the root");
    if (find_named(kEnforced, keyword) == nullptr) continue;
    const bool takes_list = keyword.ends_with("Of")
                                ? keyword != "multipleOf"
                                : keyword == "enum" || keyword == "required" || keyword == "prefixItems";
    if (takes_list && !value.is_array()) reject("{} must be a list", keyword);
    rules_.spend_parts(value.size());

    if (keyword == "type") {
      keywords.types &= read_types(value);
    } else if (keyword == "properties") {
      merge_properties(value, keywords);
    } else if (keyword == "required") {
      for (const Json& name : value) {
        if (!name.is_string()) reject("required must be a list of strings");
        keywords.required.insert(name.get_ref<const std::string&>());
      }
    } else if (keyword != "$ref" && keyword != "allOf") {
      const Json* held = keywords.others.try_emplace(keyword, &value).first->second;
      if (held != &value && *held != value) reject("{} cannot be enforced when one value has it twice", keyword);
    }
  }
  if (std::max(keywords.properties.size(), keywords.required.size()) > kMaxProperties) {
    reject("properties and required may name at most {} keys of one object", kMaxProperties);
  }
  if (schema.contains("$ref")) merge(resolve(schema.at("$ref")), keywords, depth + 1);
  if (schema.contains("allOf")) {
    for (const Json& part : schema.at("allOf")) merge(part, keywords, depth + 1);
  }
}

void KeywordReader::merge_properties(const Json& properties, Keywords& keywords) {
  if (!properties.is_object()) reject("properties must be an object");
  keywords.lists_properties = true;
  const std::map<std::string_view, const Json*> before(keywords.properties.begin(), keywords.properties.end());
  rules_.spend_parts(before.size());
  for (const auto& [name, schema] : properties.get_ref<const Json::object_t&>()) {
    const auto held = before.find(name);
    if (held == before.end()) {
      keywords.properties.emplace_back(name, &schema);
    } else if (*held->second != schema) {
      reject("properties cannot be enforced when two schemas for one value both describe '{}'", name.substr(0, 80));
    }
  }
}

const Json& KeywordReader::resolve(const Json& reference) {
  if (!reference.is_string()) reject("$ref must be a string");
  const auto& uri = reference.get_ref<const std::string&>();
  try {
    if (uri.starts_with('#')) return root_.at(Json::json_pointer(uri.substr(1)));
  } catch (const Json::exception&) {  // NOLINT(bugprone-empty-catch): it is reported below.
  }
  reject("$ref '{}' does not point into this schema", uri.substr(0, 80));
}

}  // namespace stretto::grammar
