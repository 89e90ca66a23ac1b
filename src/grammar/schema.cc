#include "grammar/schema.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "grammar/converter.h"
#include "grammar/pattern.h"

namespace stretto::grammar {
namespace {

// Numbers have a limited length, so that they end and stay finite.
constexpr const char* kIntegerRule = R"("-"? ("0" | [1-9] [0-9]{0,18}))";
constexpr const char* kFractionRule = R"(("." [0-9]{1,20})? ([eE] [+\-]? [0-9]{1,2})?)";
constexpr int64_t kLargestInteger = 999'999'999'999'999'999;
constexpr double kLargestNumber = 999'999'999'999'999;

// XGrammar's own limits: the decimals of a number in a range, the multiples that it enforces, and how many repeats it
// writes out.
constexpr double kDecimalScale = 1e6;
constexpr size_t kSpellingBytesPerPart = 256;  // References may have one long value spelt many times.
constexpr int kMaxMultiple = 1024;
constexpr int64_t kMaxMultipleRange = 9999;
constexpr int kUnrolledRepeats = 256;

// What XGrammar's basic rules, which it adds to each schema, and the rules of one range count toward the size limit.
constexpr size_t kBasicParts = 64;
constexpr size_t kRangeParts = 100;

using Properties = std::vector<std::pair<std::string_view, const Json*>>;

const Json& any_schema() {
  static const Json schema = true;
  return schema;
}

const Json& schema_under(const Keywords& keywords, std::string_view keyword) {
  const Json* schema = keywords.find(keyword);
  return schema != nullptr ? *schema : any_schema();
}

const std::string& text_under(const Keywords& keywords, std::string_view keyword) {
  if (!keywords.find(keyword)->is_string()) reject("{} must be a string", keyword);
  return keywords.find(keyword)->get_ref<const std::string&>();
}

struct Counts {
  int least = 0;
  std::optional<int> most;
};

Counts read_counts(const Keywords& keywords, std::string_view min_keyword, std::string_view max_keyword) {
  const Counts counts{keywords.count(min_keyword).value_or(0), keywords.count(max_keyword)};
  if (counts.least > counts.most.value_or(counts.least)) reject("{} is above {}", min_keyword, max_keyword);
  return counts;
}

// The tighter of a limit and its exclusive form. `sign` is 1 for the lower end of a range, and -1 for the upper.
struct Bound {
  long double value;  // Holds any int64 too.
  bool exclusive = false;
  bool given = false;
};

Bound read_bound(const Keywords& keywords, const char* inclusive, const char* exclusive, int sign, long double widest) {
  Bound bound{-sign * widest};
  for (const char* keyword : {inclusive, exclusive}) {
    const Json* limit = keywords.find(keyword);
    if (limit == nullptr) continue;
    if (!limit->is_number()) reject("{} must be a number", keyword);
    bound.given = true;
    const auto value = limit->get<long double>();
    if (sign * value >= sign * bound.value) bound = {value, keyword == exclusive, true};
  }
  return bound;
}

// The first and last integers between two bounds that are multiplied by `scale`.
std::pair<long double, long double> integers_between(const Bound& low, const Bound& high, double scale) {
  // Scaling in double undoes the rounding of a decimal such as 0.1.
  const auto scaled = [&](long double value) { return scale == 1 ? value : static_cast<double>(value) * scale; };
  const long double first = low.exclusive ? std::floor(scaled(low.value)) + 1 : std::ceil(scaled(low.value));
  const long double last = high.exclusive ? std::ceil(scaled(high.value)) - 1 : std::floor(scaled(high.value));
  if (first > last)
    reject("minimum and maximum cannot be enforced: no number that a reply can spell lies between them");
  return {first, last};
}

// Whether it is certain that no value is among both schemas' listed values.
bool list_apart(const Keywords& a, const Keywords& b) {
  const auto ours = a.listed_values();
  const auto theirs = b.listed_values();
  if (!ours || !theirs) return false;
  // The equality of objects here depends on the order of their keys.
  const auto may_equal = [](const Json* x, const Json* y) {
    return *x == *y || (x->is_structured() && y->is_structured());
  };
  return std::ranges::find_first_of(*ours, *theirs, may_equal) == ours->end();
}

class Simplifier {
 public:
  Simplifier(Rules& rules, Notation& notation, const Json& root)
      : rules_(rules), notation_(notation), reader_(root, rules) {}

  std::string value(const Json& schema) { return finish(simplify(schema)); }

  std::string arguments(const Json& schema) { return finish(simplify(read_arguments(schema), notation_.strings)); }

  std::vector<Parameter> parameters(const Json& schema, Strings& bare_strings) {
    const Keywords keywords = read_arguments(schema);
    for (const auto& [keyword, value] : keywords.others) {
      if (keyword != "additionalProperties") reject("{} cannot be enforced on this model's tool calls", keyword);
    }
    std::vector<Parameter> parameters;
    for (const auto& [name, property] : keys_of(keywords)) {
      parameters.push_back({std::string(name), keywords.required.contains(name),
                            finish(simplify(reader_.read(*property), bare_strings))});
    }
    return parameters;
  }

 private:
  Keywords read_arguments(const Json& schema) { return reader_.read(schema, {.types = kObject}); }

  std::string finish(Json plain) {
    plain["$defs"] = std::exchange(definitions_, Json::object());
    names_.clear();
    merged_.clear();
    rules_.spend_parts(kBasicParts);
    return rules_.adopt(schema_to_ebnf(dump_json(plain)), notation_.space, holes_);
  }

  std::string name_hole(const std::string& expression) {
    holes_.push_back(expression);
    return hole_name(holes_.size() - 1);
  }

  Json hole(const std::string& expression) { return {{"const", name_hole(rules_.add(expression))}}; }

  // A reference is converted once, which is also what ends a recursion.
  Json simplify(const Json& schema) {
    const Json* target = reader_.plain_reference(schema);
    if (target == nullptr) return simplify(reader_.read(schema), notation_.strings);
    if (std::ranges::count(unbracketed_, target) > 0) reject("$ref leads back to itself outside any object or array");
    const auto [entry, is_new] = names_.try_emplace(target, strformat("d{}", names_.size()));
    const std::string& name = entry->second;
    if (is_new) {
      descend();
      unbracketed_.push_back(target);
      Json definition = simplify(*target);
      definitions_[name] = std::move(definition);
      unbracketed_.pop_back();
      --depth_;
    }
    return {{"$ref", "#/$defs/" + name}};
  }

  Json simplify_member(const Json& schema) {
    std::vector<const Json*> outer = std::exchange(unbracketed_, {});
    Json plain = simplify(schema);
    unbracketed_ = std::move(outer);
    return plain;
  }

  void descend() {
    if (++depth_ > kMaxSchemaDepth)
      reject("the schema is nested more than {} deep, counting each $ref", kMaxSchemaDepth);
  }

  // `strings` spells the value if it is itself a string.
  Json simplify(const Keywords& keywords, Strings& strings) {
    descend();
    Json options = Json::array();
    if (keywords.find("anyOf") != nullptr || keywords.find("oneOf") != nullptr) {
      add_alternatives(keywords, strings, options);
    } else if (const auto values = keywords.listed_values()) {
      add_listed(keywords, *values, strings, options);
    } else {
      add_types(keywords, strings, options);
    }
    if (options.empty()) reject("no value satisfies the schema: its type, enum, const or list of choices leaves none");
    --depth_;
    return options.size() == 1 ? std::move(options[0]) : Json{{"anyOf", std::move(options)}};
  }

  void add_alternatives(Keywords shared, Strings& strings, Json& options) {
    const bool exclusive = shared.find("oneOf") != nullptr;
    const Json& schemas = *shared.others.extract(exclusive ? "oneOf" : "anyOf").mapped();
    const bool stands_alone = shared.types == kAnyType && shared.implied_types() == 0 && shared.others.empty();
    if (!exclusive && stands_alone && &strings == &notation_.strings) {
      for (const Json& schema : schemas) options.push_back(simplify(schema));
      return;
    }
    std::vector<Keywords> alternatives;
    for (const Json& schema : schemas) {
      Keywords alternative = reader_.read(schema, shared);
      if (alternative.types == 0) continue;
      if (exclusive) {
        for (Keywords& other : alternatives) keep_apart(other, alternative);
      }
      alternatives.push_back(std::move(alternative));
    }
    for (const Keywords& alternative : alternatives) options.push_back(simplify_once(alternative, strings));
  }

  // For an alternative, which may be met again within itself once a `$ref` has been merged into it.
  Json simplify_once(const Keywords& keywords, Strings& strings) {
    if (&strings != &notation_.strings || keywords.types != kObject || keywords.properties.empty()) {
      return simplify(keywords, strings);
    }
    const auto known = std::ranges::find(merged_, keywords, &Merged::keywords);
    if (known != merged_.end()) return {{"$ref", "#/$defs/" + known->name}};
    const std::string name = strformat("m{}", merged_.size());
    merged_.push_back({keywords, name});
    Json definition = simplify(keywords, strings);
    definitions_[name] = std::move(definition);
    return {{"$ref", "#/$defs/" + name}};
  }

  // Makes sure that no value satisfies both. A property that tells two objects apart becomes required.
  void keep_apart(Keywords& a, Keywords& b) {
    const auto listed = [](const Keywords& keywords) { return schema_under(keywords, "enum").size(); };
    rules_.spend_parts(1 + (listed(a) * listed(b) + a.properties.size() * b.properties.size()) / kUnrolledRepeats);
    if ((a.types & b.types) == 0 || list_apart(a, b)) return;
    for (const auto& [name, schema] : a.properties) {
      const auto other = std::ranges::find(b.properties, name, &Properties::value_type::first);
      if ((a.types & b.types) != kObject || other == b.properties.end()) continue;
      if (!list_apart(reader_.read(*schema), reader_.read(*other->second))) continue;
      a.required.insert(name);
      b.required.insert(name);
      return;
    }
    reject(
        "oneOf cannot be enforced unless its choices differ in type, in value or in one property's value; use anyOf");
  }

  void add_listed(const Keywords& keywords, const std::vector<const Json*>& values, Strings& strings, Json& options) {
    if ((keywords.implied_types() & keywords.types) != 0) {
      reject("enum and const cannot be enforced beside a keyword other than type");
    }
    std::vector<std::string> spellings;
    spellings.reserve(values.size());
    for (const Json* value : values) {
      spellings.push_back(spell(*value, strings));
      rules_.spend_parts(spellings.back().size() / kSpellingBytesPerPart);
    }
    if (!spellings.empty()) options.push_back(hole(choice(spellings)));
  }

  std::string spell(const Json& value, const Strings& strings) {
    if (value.is_string()) return strings.exactly(value.get_ref<const std::string&>());
    if (!value.is_structured()) return literal(dump_json(value));
    const std::string& space = notation_.space;
    std::string members;
    for (auto member = value.begin(); member != value.end(); ++member) {
      if (!members.empty()) members += strformat(R"("," {} )", space);
      if (value.is_object()) members += strformat(R"({} ":" {} )", spell_key(member.key()), space);
      members += strformat("{} {} ", spell(*member, notation_.strings), space);
    }
    return strformat(R"("{}" {} {}"{}")", value.is_object() ? '{' : '[', space, members, value.is_object() ? '}' : ']');
  }

  std::string spell_key(const std::string& key) const {
    const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-' || c >= 0x80; };
    const bool bare = notation_.bare_keys && !key.empty() && std::ranges::all_of(key, is_plain);
    return bare ? literal(key) : notation_.strings.exactly(key);
  }

  std::string any_key() {
    return notation_.bare_keys ? rules_.add(R"([A-Za-z0-9_\-]+)") : notation_.strings.of_length(0, std::nullopt);
  }

  std::string any_number() { return rules_.add(kIntegerRule) + ' ' + rules_.add(kFractionRule); }

  std::string any_value() {
    std::string& name = notation_.any_value;
    if (!name.empty()) return name;
    name = rules_.new_name();
    const std::string& space = notation_.space;
    const auto list = [&](char open, const std::string& member, char close) {
      return strformat(R"("{0}" {1} ({2} {1} ("," {1} {2} {1})*)? "{3}")", open, space, member, close);
    };
    rules_.define(name, strformat(R"({} | {} | {} | {} | "true" | "false" | "null")",
                                  list('{', strformat(R"({0} {1} ":" {1} {2})", any_key(), space, name), '}'),
                                  list('[', name, ']'), notation_.strings.of_length(0, std::nullopt), any_number()));
    return name;
  }

  void add_types(const Keywords& keywords, Strings& strings, Json& options) {
    const unsigned types = keywords.types == kAnyType ? keywords.implied_types() : keywords.types;
    if (keywords.types == kAnyType && types == 0) {
      options.push_back(hole(&strings == &notation_.strings ? any_value() : strings.of_length(0, std::nullopt)));
    }
    if ((types & kObject) != 0) options.push_back(simplify_object(keywords));
    if ((types & kArray) != 0) options.push_back(simplify_array(keywords));
    if ((types & kString) != 0) options.push_back(hole(string_rule(keywords, strings)));
    if ((types & kInteger) != 0) {
      // The whole multiples of a whole number are integers.
      const bool whole = (types & kFraction) == 0 || keywords.find("multipleOf") != nullptr;
      options.push_back(whole ? simplify_integer(keywords) : simplify_number(keywords));
    }
    if ((types & kBoolean) != 0) options.push_back({{"type", "boolean"}});
    if ((types & kNull) != 0) options.push_back({{"type", "null"}});
  }

  // The listed properties that can have a value, and those that are only required.
  Properties keys_of(const Keywords& keywords) const {
    Properties keys = keywords.properties;
    std::set<std::string_view> unlisted = keywords.required;
    for (const auto& [name, schema] : keys) unlisted.erase(name);
    for (const std::string_view name : unlisted)
      keys.emplace_back(name, &schema_under(keywords, "additionalProperties"));
    std::erase_if(keys, [&](const auto& key) {
      if (*key.second != false) return false;
      if (keywords.required.contains(key.first))
        reject("required names '{}', which may not appear", key.first.substr(0, 80));
      return true;
    });
    if (notation_.bare_keys) {
      const auto lower = [](unsigned char c) { return std::tolower(c); };
      std::ranges::stable_sort(keys, [&](const auto& a, const auto& b) {
        return std::ranges::lexicographical_compare(a.first, b.first, {}, lower, lower);
      });
    }
    return keys;
  }

  Json simplify_object(const Keywords& keywords) {
    const Properties keys = keys_of(keywords);
    const Counts counts = read_counts(keywords, "minProperties", "maxProperties");
    const Json* extra = keywords.find("additionalProperties");
    const bool is_map = keys.empty() && (extra != nullptr ? *extra != false : !keywords.lists_properties);
    // A map's keys may repeat, and so count as one.
    const int available = is_map ? 1 : static_cast<int>(keys.size());
    if (counts.least > available) reject("minProperties cannot be enforced beyond the listed properties");
    if (std::ssize(keywords.required) > counts.most.value_or(available))
      reject("maxProperties is below what is required");

    Json plain = {{"type", "object"}, {"minProperties", counts.least}};
    if (counts.most && (is_map || *counts.most < available)) plain["maxProperties"] = *counts.most;
    rules_.spend_parts(is_map ? std::min(counts.most.value_or(0), kUnrolledRepeats)
                              : keys.size() * (1 + std::min(counts.most.value_or(counts.least), available)));
    const Json* names = keywords.find("propertyNames");
    if (is_map) {
      plain["propertyNames"] =
          names != nullptr ? simplify(reader_.read(*names, {.types = kString}), notation_.strings) : hole(any_key());
      plain["additionalProperties"] = simplify_member(schema_under(keywords, "additionalProperties"));
      return plain;
    }
    if (names != nullptr && !keys.empty()) reject("propertyNames cannot be enforced beside properties or required");
    Json properties = Json::object();
    Json required = Json::array();
    for (const auto& [name, schema] : keys) {
      const std::string spelling = spell_key(std::string(name));
      rules_.spend_parts(name.size() / 8);
      const std::string key = name_hole(spelling);
      properties[key] = simplify_member(*schema);
      if (keywords.required.contains(name)) required.push_back(key);
    }
    plain["properties"] = std::move(properties);
    plain["required"] = std::move(required);
    return plain;
  }

  Json simplify_array(const Keywords& keywords) {
    const Counts counts = read_counts(keywords, "minItems", "maxItems");
    const Json& items = schema_under(keywords, "items");
    if (items.is_array()) reject("items cannot be enforced as a list; use prefixItems");
    rules_.spend_parts(size_t{4} * std::min(counts.most.value_or(counts.least), kUnrolledRepeats));

    Json prefix = Json::array();
    if (const Json* schemas = keywords.find("prefixItems")) {
      for (const Json& schema : *schemas) {
        if (std::ssize(prefix) != counts.most) prefix.push_back(simplify_member(schema));
      }
    }
    const bool closed = items == false || std::ssize(prefix) == counts.most;
    if (closed && counts.least > std::ssize(prefix)) reject("minItems is above what prefixItems and items allow");
    Json plain = {{"type", "array"}, {"minItems", counts.least}, {"prefixItems", std::move(prefix)}};
    plain["items"] = closed ? Json(false) : simplify_member(items);
    if (counts.most) plain["maxItems"] = *counts.most;
    return plain;
  }

  std::string string_rule(const Keywords& keywords, Strings& strings) {
    const Counts length = read_counts(keywords, "minLength", "maxLength");
    const bool has_pattern = keywords.find("pattern") != nullptr;
    const bool has_format = keywords.find("format") != nullptr;
    if (!has_pattern && !has_format) return strings.of_length(length.least, length.most);
    if (has_pattern && has_format) reject("pattern cannot be enforced beside format");
    if (length.least > (has_format ? 1 : 0) || length.most) {
      reject("{} cannot be enforced beside {}", length.most ? "maxLength" : "minLength",
             has_format ? "format" : "pattern");
    }
    if (has_format) return strings.matching(read_pattern(format_pattern(text_under(keywords, "format"))).regex);
    const Pattern pattern = read_pattern(text_under(keywords, "pattern"));
    if (patterns_.insert(pattern.regex).second) {
      rules_.spend_text_positions(pattern.positions, "pattern");
      if (const auto fault = find_regex_fault(pattern.regex)) reject("pattern cannot be enforced: {}", *fault);
    }
    return strings.matching(pattern.regex);
  }

  Json simplify_integer(const Keywords& keywords) {
    const Bound low = read_bound(keywords, "minimum", "exclusiveMinimum", 1, kLargestInteger);
    const Bound high = read_bound(keywords, "maximum", "exclusiveMaximum", -1, kLargestInteger);
    const Json* multiple = keywords.find("multipleOf");
    const double step = multiple == nullptr ? 1 : multiple->is_number() ? multiple->get<double>() : 0;
    if (step < 1 || step > kMaxMultiple || step != std::trunc(step)) {
      reject("multipleOf cannot be enforced unless it is a whole number from 1 to {}", kMaxMultiple);
    }
    const bool ranged = low.given || high.given;
    if (!ranged && step == 1) return hole(kIntegerRule);

    Json plain = {{"type", "integer"}};
    const auto [first, last] = integers_between(low, high, 1);
    if (ranged) plain.update({{"minimum", static_cast<int64_t>(first)}, {"maximum", static_cast<int64_t>(last)}});
    if (step > 1) {
      if (ranged && last - first > kMaxMultipleRange) {
        reject("multipleOf cannot be enforced in a range that is wider than {}", kMaxMultipleRange);
      }
      plain["multipleOf"] = static_cast<int>(step);
      rules_.spend_parts(static_cast<size_t>(ranged ? (last - first) / step : 10 * step));
    }
    rules_.spend_parts(kRangeParts);
    return plain;
  }

  Json simplify_number(const Keywords& keywords) {
    const Bound low = read_bound(keywords, "minimum", "exclusiveMinimum", 1, kLargestNumber);
    const Bound high = read_bound(keywords, "maximum", "exclusiveMaximum", -1, kLargestNumber);
    if (!low.given && !high.given) return hole(any_number());
    integers_between(low, high, kDecimalScale);
    rules_.spend_parts(kRangeParts);
    return {{"type", "number"},
            {low.exclusive ? "exclusiveMinimum" : "minimum", static_cast<double>(low.value)},
            {high.exclusive ? "exclusiveMaximum" : "maximum", static_cast<double>(high.value)}};
  }

  struct Merged {
    Keywords keywords;
    std::string name;
  };

  Rules& rules_;
  Notation& notation_;
  KeywordReader reader_;
  std::vector<std::string> holes_;
  Json definitions_ = Json::object();
  std::map<const Json*, std::string> names_;  // Among the definitions, of the targets of references.
  std::vector<Merged> merged_;
  std::vector<const Json*> unbracketed_;  // The targets entered since the last object or array.
  std::set<std::string> patterns_;
  int depth_ = 0;
};

}  // namespace

std::string add_schema(Rules& rules, Notation& notation, const Json& schema) {
  return Simplifier(rules, notation, schema).value(schema);
}

std::string add_arguments(Rules& rules, Notation& notation, const Json& schema) {
  return Simplifier(rules, notation, schema).arguments(schema);
}

std::vector<Parameter> add_parameters(Rules& rules, Notation& notation, Strings& bare_strings, const Json& schema) {
  return Simplifier(rules, notation, schema).parameters(schema, bare_strings);
}

}  // namespace stretto::grammar
