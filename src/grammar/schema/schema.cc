#include "grammar/schema/schema.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "base/json.h"
#include "grammar/regex/formats.h"
#include "grammar/schema/demands.h"
#include "grammar/schema/exclusions.h"
#include "grammar/schema/numbers.h"

namespace stretto::grammar {
namespace {

constexpr size_t kMaxProperties = 1024;
constexpr int kMaxMultiple = 1024;
constexpr size_t kMaxSetValues = 8;  // For the items of a set to come in any order, which takes 2^n rules.

// Nothing if no value satisfies the schema.
using Expression = std::optional<std::string>;

std::string any_key(Rules& rules, const Notation& notation) {
  return notation.bare_keys ? rules.add(R"([A-Za-z0-9_\-]+)") : notation.strings.any();
}

std::string any_list(const Notation& notation, char open, const std::string& member, char close) {
  return strformat(R"("{0}" {1} ({2} {1} ("," {1} {2} {1})*)? "{3}")", open, notation.space, member, close);
}

std::string any_value(Rules& rules, Notation& notation) {
  if (!notation.any_value.empty()) return notation.any_value;
  std::string name = notation.any_value = rules.new_name();
  rules.define(
      name, strformat(R"({} | {} | {} | {} | "true" | "false" | "null")", add_any_object(rules, notation),
                      any_list(notation, '[', name, ']'), notation.strings.any(), add_number(rules, {}).value_or("")));
  return name;
}

class SchemaWriter {
 public:
  SchemaWriter(Rules& rules, Notation& notation, const Schema& schema)
      : rules_(rules),
        notation_(notation),
        space_(notation.space),
        root_(schema.json),
        reader_(schema.json, rules, schema.strict) {}

  std::string write(unsigned types) {
    const Expression root = value(reader_.read(root_, {.types = types}), notation_.strings);
    if (!root) reject_as_empty();
    return *root;
  }

  std::vector<Parameter> write_parameters(const Strings& bare_strings) {
    const Demands object = reader_.read(root_, {.types = kObject});
    const Counts counts = object.counts("minProperties", "maxProperties");
    if (!object.branchings.empty() || !object.excluded.empty() || object.listed_values() ||
        counts.least > std::ssize(object.required) || counts.most < std::ssize(listed_keys(object))) {
      reader_.cannot_enforce("this model's calls take no anyOf, oneOf, not, enum or limit on the number of parameters");
    }
    const std::optional<std::vector<Parameter>> members = listed_members(object, bare_strings);
    if (!members || object.types == 0) reject_as_empty();
    return *members;
  }

 private:
  [[noreturn]] void reject_as_empty() const { reject("no value satisfies the schema: {}", why_empty_); }

  std::nullopt_t empty(std::string why) {
    why_empty_ = std::move(why);
    return std::nullopt;
  }

  // `strings` spells the value if it is itself a string. Equal demands are written once, which also ends a recursion.
  Expression value(const Demands& demands, const Strings& strings) {
    if (demands == Demands()) return &strings == &notation_.strings ? any_value(rules_, notation_) : strings.any();
    const auto [entry, is_new] = written_.try_emplace({demands, &strings});
    if (!is_new) return entry->second;
    if (++depth_ > kMaxSchemaDepth)
      reject("the schema is nested more than {} deep, counting each $ref", kMaxSchemaDepth);
    const std::string name = entry->second.emplace(rules_.new_name());
    const size_t first_inner = order_.size();
    std::vector<std::string> options;
    try {
      options = value_options(demands, strings);
      rules_.define(name, options.empty() ? "\"\"" : choice(options));
    } catch (const Error&) {
      rules_.define(name, "\"\"");  // The grammar outlives the refusal if the tool is not strict.
      throw;
    }
    --depth_;
    if (options.empty()) {
      // The values that were written on the way may refer to this one.
      for (; order_.size() > first_inner; order_.pop_back()) written_.erase(order_.back());
      return entry->second = std::nullopt;
    }
    order_.push_back(entry);
    return name;
  }

  std::vector<std::string> value_options(const Demands& demands, const Strings& strings) {
    std::vector<std::string> options;
    const auto offer = [&](const Expression& option) {
      if (option) options.push_back(*option);
    };
    const auto offer_if_valid = [&](const Json& listed) {
      rules_.spend_parts(1);
      if (reader_.admits(demands, listed)) offer(spell(listed, strings));
    };
    why_empty_ = "its type, enum, const or list of choices leaves none";
    if (const auto values = demands.listed_values()) {
      for (const Json* listed : *values) offer_if_valid(*listed);
    } else if (!demands.branchings.empty()) {
      for (const Demands& branch : reader_.branches(demands)) offer(value(branch, strings));
    } else {
      // Where no type is given, the keywords show which is meant.
      const unsigned types =
          demands.types == kAnyType && demands.implied_types != 0 ? demands.implied_types : demands.types;
      for (const unsigned type : {kObject, kArray, kString, kNumber}) {
        if ((types & type) != 0) offer(value_of_type(demands, types & type, strings));
      }
      for (const Json& word : {Json(true), Json(false), Json()}) {
        if ((types & type_of(word)) != 0) offer_if_valid(word);
      }
    }
    return options;
  }

  Expression value_of_type(Demands demands, unsigned type, const Strings& strings) {
    demands.types = type;
    StringDemands text;
    const std::optional<Demands> narrowed = apply_exclusions(reader_, std::move(demands), text);
    if (!narrowed) return empty("not, oneOf or if rules out every one");
    if (type == kObject) return object(*narrowed);
    if (type == kArray) return array(*narrowed);
    return type == kString ? string(*narrowed, std::move(text), strings) : number(*narrowed);
  }

  Expression spell(const Json& listed, const Strings& strings) {
    if (listed.is_string()) {
      Expression spelled = strings.exactly(listed.get_ref<const std::string&>());
      if (!spelled) reader_.cannot_enforce("enum or const has a string that this model's tool calls cannot spell");
      return spelled;
    }
    if (!listed.is_structured()) return literal(dump_json(listed));
    std::string members;
    for (auto member = listed.begin(); member != listed.end(); ++member) {
      const Expression spelled = spell(*member, notation_.strings);
      if (!spelled) return std::nullopt;
      if (!members.empty()) members += strformat(R"("," {} )", space_);
      if (listed.is_object()) members += strformat(R"({} ":" {} )", spell_key(member.key()), space_);
      members += strformat("{} {} ", *spelled, space_);
    }
    return strformat(R"("{}" {} {}"{}")", listed.is_object() ? '{' : '[', space_, members,
                     listed.is_object() ? '}' : ']');
  }

  std::string spell_key(const std::string& key) const {
    const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-' || c >= 0x80; };
    if (notation_.bare_keys && !key.empty() && std::ranges::all_of(key, is_plain)) return literal(key);
    const Expression quoted = notation_.strings.exactly(key);
    if (!quoted) reject("a call cannot spell the key {}", dump_json(key.substr(0, 80)));
    return *quoted;
  }

  // Without the optional ones that nothing satisfies.
  std::optional<std::vector<Parameter>> listed_members(const Demands& object, const Strings& strings) {
    std::vector<std::string_view> keys = listed_keys(object);
    if (keys.size() > kMaxProperties)
      reject("properties and required may name at most {} keys of one object", kMaxProperties);
    if (notation_.bare_keys) std::ranges::stable_sort(keys, {}, lower_case);
    std::vector<Parameter> members;
    for (const std::string_view key : keys) {
      const bool required = object.required.contains(key);
      if (const Expression held = value(reader_.member(object, key), strings)) {
        members.push_back({std::string(key), required, *held});
      } else if (required) {
        return empty(strformat("required names '{}', which can have no value: {}", key.substr(0, 80),
                               why_empty_.substr(0, 200)));
      }
    }
    return members;
  }

  // One member whose key is not listed. An object has such members if it is a map, or has `patternProperties`.
  Expression unlisted_member(const Demands& object, bool lists_none) {
    std::vector<const std::string*> patterns;
    for (const Json* schemas : object.values_of("patternProperties")) {
      for (const auto& [pattern, schema] : schemas->get_ref<const Json::object_t&>()) {
        if (reader_.check_pattern(pattern)) patterns.push_back(&pattern);
      }
    }
    const bool describes_keys = !patterns.empty() || !object.values_of("properties").empty();
    std::vector<const std::string*> kinds = patterns;  // Null stands for the keys that match no pattern.
    if (lists_none && (!describes_keys || !object.values_of("additionalProperties").empty())) kinds.push_back(nullptr);
    std::vector<std::string_view> taken = listed_keys(object);
    taken.insert(taken.end(), object.absent.begin(), object.absent.end());

    std::vector<std::string> options;
    for (const std::string* kind : kinds) {
      const Expression held = value(reader_.unlisted_member(object, kind), notation_.strings);
      if (!held) continue;
      Demands names = reader_.key_names(object);
      if (kind != nullptr) names = reader_.read(reader_.keep({{"pattern", *kind}}), names);
      if (!taken.empty()) names.excluded.push_back(&reader_.keep({{"enum", taken}}));
      for (const std::string* other : patterns) {
        if (kind == nullptr || *other != *kind) names.excluded.push_back(&reader_.keep({{"pattern", *other}}));
      }
      const Expression key =
          names == Demands{.types = kString} ? any_key(rules_, notation_) : value(names, notation_.strings);
      if (key) options.push_back(strformat(R"({0} {1} ":" {1} {2} {1})", *key, space_, *held));
    }
    return options.empty() ? Expression() : rules_.add(choice(options));
  }

  // What may follow the listed members, once `count` have been written. Unlisted keys may repeat, so they count as one.
  Expression object_end(const Expression& unlisted, int count, const Counts& counts) {
    if (!unlisted || count >= counts.most) return count >= counts.least ? Expression(R"("}")") : std::nullopt;
    if (count + 1 < counts.least) return std::nullopt;
    const std::string more = strformat(R"("," {} {})", space_, *unlisted);
    const std::string others = repeats(more, 0, counts.most == kUnbounded ? kUnbounded : counts.most - count - 1);
    return rules_.add(
        strformat(R"(({} {}){} "}}")", count > 0 ? more : *unlisted, others, count >= counts.least ? "?" : ""));
  }

  Expression object(const Demands& demands) {
    const std::optional<std::vector<Parameter>> members = listed_members(demands, notation_.strings);
    if (!members) return std::nullopt;
    const Expression unlisted = unlisted_member(demands, members->empty());
    Counts counts = demands.counts("minProperties", "maxProperties");
    const int listed = static_cast<int>(members->size());
    if (counts.least > listed + (unlisted ? 1 : 0)) {
      reader_.cannot_enforce("minProperties cannot be enforced beyond the listed properties");
      counts.least = 0;
    }
    if (!unlisted && counts.most >= listed) counts.most = kUnbounded;

    // rest[n] is the rest of the object once n members have been written. Counts that no limit tells apart share the
    // last.
    const int last = counts.most != kUnbounded ? std::min(counts.most, listed) : std::max(counts.least, 1);
    std::vector<Expression> rest(last + 1);
    for (int count = 0; count <= last; ++count) rest[count] = object_end(unlisted, count, counts);
    for (size_t i = members->size(); i-- > 0;) {
      const auto& member = (*members)[i];
      const std::string pair =
          rules_.add(strformat(R"({0} {1} ":" {1} {2} {1})", spell_key(member.name), space_, member.value));
      for (int count = 0; count <= last; ++count) {
        rules_.spend_parts(1);
        std::vector<std::string> options;
        if (const Expression& after = rest[std::min(count + 1, last)]; after && count < counts.most) {
          options.push_back(strformat("{}{} {}", count > 0 ? R"("," )" + space_ + ' ' : "", pair, *after));
        }
        if (!member.required && rest[count]) options.push_back(*rest[count]);
        rest[count] = options.empty() ? Expression() : rules_.add(choice(options));
      }
    }
    if (!rest[0]) return empty("maxProperties is below what is required");
    return strformat(R"("{{" {} {})", space_, *rest[0]);
  }

  std::string repeats(const std::string& expression, int least, int most) {
    if (most == 0) return "\"\"";
    if (least == 0 && most == kUnbounded) return rules_.add('(' + expression + ")*");
    return rules_.add(
        strformat("{}{{{},{}}}", rules_.add(expression), least, most == kUnbounded ? "" : std::to_string(most)));
  }

  Expression array(const Demands& demands) {
    Counts counts = demands.counts("minItems", "maxItems");
    const auto tuple_size = static_cast<int>(SchemaReader::tuple_size(demands));
    std::vector<std::string> items;  // The last stands for all that follow the tuple.
    while (std::ssize(items) <= tuple_size && std::ssize(items) < counts.most) {
      const Expression item = value(reader_.item(demands, items.size()), notation_.strings);
      if (item) items.push_back(*item + ' ' + space_);
      if (!item) counts.most = static_cast<int>(items.size());
    }
    if (counts.least > counts.most) return empty("minItems is above what maxItems and items allow");
    const bool unique =
        std::ranges::any_of(demands.values_of("uniqueItems"), [](const Json* on) { return *on == true; });
    if (unique && counts.most > 1) {
      const Demands item = reader_.item(demands, 0);
      if (const auto values = item.listed_values(); values && tuple_size == 0) return set(item, *values, counts);
      reader_.cannot_enforce("uniqueItems cannot be enforced unless the items are an enum");
    }

    const int written = static_cast<int>(items.size());
    const std::string comma = R"("," )" + space_ + ' ';
    std::string rest = written == 0 ? "\"\""
                                    : repeats(comma + items.back(), std::max(counts.least - written, 0),
                                              counts.most == kUnbounded ? kUnbounded : counts.most - written);
    for (int i = written - 1; i >= 0; --i) {
      rest =
          rules_.add(strformat("{}{} {}{}", i > 0 ? comma : "", items[i], rest, i >= counts.least ? R"( | "")" : ""));
    }
    return strformat(R"("[" {} {} "]")", space_, rest);
  }

  // An array of distinct listed values. A few may come in any order, and more only in the order of their list.
  Expression set(const Demands& item, const std::vector<const Json*>& values, const Counts& counts) {
    std::vector<std::string> spellings;
    for (const Json* listed : values) {
      const Expression spelled = reader_.admits(item, *listed) ? spell(*listed, notation_.strings) : std::nullopt;
      if (spelled && std::ranges::count(spellings, *spelled) == 0) spellings.push_back(*spelled);
      rules_.spend_parts(1 + spellings.size() / 64);
    }
    std::map<std::pair<std::vector<bool>, int>, Expression> known;
    const std::function<Expression(const std::vector<bool>&, int)> rest = [&](const std::vector<bool>& used,
                                                                              int count) {
      if (const auto found = known.find({used, count}); found != known.end()) return found->second;
      std::vector<std::string> options;
      if (count >= counts.least) options.emplace_back(R"("]")");
      const int next = counts.most < std::ssize(spellings) ? count + 1 : std::min(count + 1, std::max(counts.least, 1));
      for (size_t i = 0; i < used.size() && count < counts.most; ++i) {
        if (used[i]) continue;
        rules_.spend_parts(1 + used.size() / 64);
        std::vector<bool> now_used = used;
        std::fill(now_used.begin() + (used.size() > kMaxSetValues ? 0 : i), now_used.begin() + i + 1, true);
        if (const Expression after = rest(now_used, next)) {
          options.push_back(
              strformat("{}{} {} {}", count > 0 ? R"("," )" + space_ + ' ' : "", spellings[i], space_, *after));
        }
      }
      return known[{used, count}] = options.empty() ? Expression() : rules_.add(choice(options));
    };
    const Expression members = rest(std::vector<bool>(spellings.size()), 0);
    if (!members) return empty("minItems is above the number of distinct items");
    return strformat(R"("[" {} {})", space_, *members);
  }

  Expression string(const Demands& demands, StringDemands text, const Strings& strings) {
    const Counts length = demands.counts("minLength", "maxLength");
    if (length.least > length.most) return empty("minLength is above maxLength");
    text.least = length.least;
    text.most = length.most;
    for (const Json* pattern : demands.values_of("pattern")) {
      if (reader_.check_pattern(pattern->get<std::string>())) text.patterns.push_back(pattern->get<std::string>());
    }
    StringDemands formatted = text;
    for (const Json* format : demands.values_of("format")) {
      if (const auto pattern = format_pattern(format->get<std::string>())) formatted.patterns.push_back(*pattern);
    }
    if (Expression both = strings.meeting(formatted)) return both;
    Expression unformatted = strings.meeting(text);
    if (!unformatted) return empty("no string matches its pattern within minLength and maxLength");
    reader_.cannot_enforce("format cannot be enforced beside this pattern or length");
    return unformatted;
  }

  // The whole multiples of a whole number are integers.
  Expression number(const Demands& demands) {
    NumberDemands range = demands.range();
    for (const Json* step : demands.values_of("multipleOf")) {
      const bool fits = type_of(*step) == kInteger && *step <= kMaxMultiple;
      if (const int multiple = fits ? std::lcm(range.multiple, step->get<int>()) : 0;
          fits && multiple <= kMaxMultiple) {
        range.multiple = multiple;
        range.whole = true;
      } else {
        reader_.cannot_enforce(
            strformat("multipleOf cannot be enforced unless it is a whole number from 1 to {}", kMaxMultiple));
      }
    }
    if (Expression spelled = add_number(rules_, range)) return spelled;
    if (range.low && range.high && (range.whole || range.low->value >= range.high->value)) {
      return empty("no such number lies between minimum and maximum");
    }
    reader_.cannot_enforce(
        "minimum and maximum cannot be enforced: no number that a reply can spell lies between them");
    return add_number(rules_, {.whole = range.whole});
  }

  using Written = std::map<std::pair<Demands, const Strings*>, Expression>;

  Rules& rules_;
  Notation& notation_;
  const std::string& space_;
  const Json& root_;
  SchemaReader reader_;
  Written written_;
  std::vector<Written::iterator> order_;  // Of the values that have an expression, as they were completed.
  std::string why_empty_ = "its type leaves none";
  int depth_ = 0;
};

}  // namespace

std::string add_schema(Rules& rules, Notation& notation, const Schema& schema) {
  return SchemaWriter(rules, notation, schema).write(kAnyType);
}

std::string add_arguments(Rules& rules, Notation& notation, const Schema& schema) {
  return SchemaWriter(rules, notation, schema).write(kObject);
}

std::string add_any_object(Rules& rules, Notation& notation) {
  const std::string member =
      strformat(R"({0} {1} ":" {1} {2})", any_key(rules, notation), notation.space, any_value(rules, notation));
  return rules.add(any_list(notation, '{', member, '}'));
}

std::vector<Parameter> add_parameters(Rules& rules, Notation& notation, const Strings& bare_strings,
                                      const Schema& schema) {
  return SchemaWriter(rules, notation, schema).write_parameters(bare_strings);
}

}  // namespace stretto::grammar
