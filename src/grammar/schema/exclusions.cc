#include "grammar/schema/exclusions.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/json.h"

namespace stretto::grammar {
namespace {

constexpr int kMaxProofDepth = 3;

bool is_below(const std::optional<Bound>& high, const std::optional<Bound>& low) {
  return high && low &&
         (high->value < low->value || (high->value == low->value && (high->exclusive || low->exclusive)));
}

// A rival is a schema that the value must fail.
class Narrower {
 public:
  Narrower(SchemaReader& reader, Demands& ours, StringDemands& text) : reader_(reader), ours_(ours), text_(text) {}

  // Returns false if every value of ours satisfies the rival.
  bool avoid(const Demands& rival, int depth) {
    if (depth > kMaxSchemaDepth) reject("the schema is nested more than {} deep, counting each $ref", kMaxSchemaDepth);
    if (are_apart(ours_, rival, 0)) return true;
    const bool judges_type = (rival.implied_types & ours_.types) != 0 || rival.listed_values();
    if (judges_type && avoid_by_keywords(rival)) return true;
    if (!rival.branchings.empty()) {
      return std::ranges::all_of(reader_.branches(rival), [&](const Demands& way) { return avoid(way, depth + 1); });
    }
    if (rival.excluded.empty() && (ours_.types & ~rival.types) == 0 && (!judges_type || follows_from_ours(rival))) {
      return false;
    }
    reader_.cannot_enforce(
        "oneOf, not and if cannot be enforced unless the schemas differ in a type, a listed value, a pattern, a range "
        "or "
        "a property; use anyOf");
    return true;
  }

 private:
  // Whether it is certain that no value meets both.
  bool are_apart(const Demands& a, const Demands& b, int depth) {
    const unsigned shared = a.types & b.types;
    if (shared == 0) return true;
    if (const auto values = a.listed_values() ? a.listed_values() : b.listed_values()) {
      return std::ranges::none_of(*values,
                                  [&](const Json* v) { return reader_.admits(a, *v) && reader_.admits(b, *v); });
    }
    if ((shared & ~kNumber) == 0)
      return is_below(a.range().high, b.range().low) || is_below(b.range().high, a.range().low);
    if (shared == kString || shared == kArray) {
      const auto counts = [&](const Demands& of) {
        return shared == kString ? of.counts("minLength", "maxLength") : of.counts("minItems", "maxItems");
      };
      return counts(a).most < counts(b).least || counts(b).most < counts(a).least;
    }
    if (shared != kObject || depth == kMaxProofDepth) return false;
    const auto tells_apart = [&](std::string_view key) {
      return are_apart(reader_.member(a, key), reader_.member(b, key), depth + 1);
    };
    return std::ranges::any_of(a.required, tells_apart) || std::ranges::any_of(b.required, tells_apart);
  }

  bool follows_from_ours(const Demands& rival) const {
    const auto is_ours = [&](const Json* schema) { return std::ranges::count(ours_.schemas, schema) > 0; };
    return std::ranges::all_of(rival.schemas, is_ours) && std::ranges::includes(ours_.required, rival.required);
  }

  bool avoid_by_keywords(const Demands& rival) {
    if (ours_.types == kString) return avoid_as_string(rival);
    if (ours_.types == kObject) return avoid_as_object(rival);
    if (ours_.types == kArray) {
      if (!are_apart(reader_.item(ours_, 0), reader_.item(rival, 0), 0)) return false;
      return narrow({{"minItems", 1}});
    }
    const NumberDemands range = rival.range();
    if (range.low && !range.high) {
      return narrow({{range.low->exclusive ? "maximum" : "exclusiveMaximum", range.low->value.nearest}});
    }
    if (!range.high || range.low) return false;
    return narrow({{range.high->exclusive ? "minimum" : "exclusiveMinimum", range.high->value.nearest}});
  }

  bool narrow(Json schema) {
    ours_ = reader_.read(reader_.keep(std::move(schema)), ours_);
    return true;
  }

  bool avoid_as_string(const Demands& rival) {
    if (const auto values = rival.listed_values()) {
      for (const Json* value : *values) {
        if (value->is_string() && reader_.admits(rival, *value))
          text_.excluded_values.push_back(value->get<std::string>());
      }
      return true;
    }
    const std::vector<const Json*> our_patterns = ours_.values_of("pattern");
    for (const Json* pattern : rival.values_of("pattern")) {
      if (std::ranges::any_of(our_patterns, [&](const Json* own) { return *own == *pattern; })) continue;
      if (!reader_.check_pattern(pattern->get<std::string>())) continue;
      text_.excluded_patterns.push_back(pattern->get<std::string>());
      return true;
    }
    const Counts length = rival.counts("minLength", "maxLength");
    const Counts our_length = ours_.counts("minLength", "maxLength");
    if (length.most < our_length.most) return narrow({{"minLength", length.most + 1}});
    return length.least > our_length.least && narrow({{"maxLength", length.least - 1}});
  }

  // The ways are tried in the order of how little they take from the model.
  bool avoid_as_object(const Demands& rival) {
    const std::vector<std::string_view> keys = listed_keys(ours_);
    const auto leave_out = [&](std::string_view key) { return ours_.absent.insert(key), true; };
    const auto demand = [&](std::string_view key) { return ours_.required.insert(key), true; };
    for (const std::string_view key : rival.required) {
      if (std::ranges::count(keys, key) == 0) return leave_out(key);
    }
    for (const std::string_view key : keys) {
      const Demands member = reader_.member(ours_, key);
      if (member.types != 0 && are_apart(member, reader_.member(rival, key), 0)) return demand(key);
    }
    for (const std::string_view key : rival.required) {
      if (!ours_.required.contains(key)) return leave_out(key);
    }
    for (const Json* properties : rival.values_of("properties")) {
      for (const auto& [key, schema] : properties->get_ref<const Json::object_t&>()) {
        if (std::ranges::count(keys, key) == 0 || says_the_same(key, schema)) continue;
        ours_.excluded_members.emplace_back(key, &schema);
        return ours_.required.contains(key) || rival.required.contains(key) || demand(key);
      }
    }
    return false;
  }

  bool says_the_same(std::string_view key, const Json& schema) {
    const Demands member = reader_.member(ours_, key);
    const Demands other = reader_.read(schema);
    const auto is_ours = [&](const Json* part) {
      return std::ranges::any_of(member.schemas, [&](const Json* own) { return *own == *part; });
    };
    return (member.types & ~other.types) == 0 && std::ranges::all_of(other.schemas, is_ours);
  }

  SchemaReader& reader_;
  Demands& ours_;
  StringDemands& text_;
};

}  // namespace

std::vector<std::string_view> listed_keys(const Demands& object) {
  std::vector<std::string_view> keys;
  std::set<std::string_view> seen;
  for (const Json* properties : object.values_of("properties")) {
    for (const auto& [key, schema] : properties->get_ref<const Json::object_t&>()) {
      if (seen.insert(key).second) keys.emplace_back(key);
    }
  }
  for (const std::string_view key : object.required) {
    if (!seen.contains(key)) keys.push_back(key);
  }
  return keys;
}

std::optional<Demands> apply_exclusions(SchemaReader& reader, Demands demands, StringDemands& text) {
  for (const Json* schema : std::exchange(demands.excluded, {})) {
    if (!Narrower(reader, demands, text).avoid(reader.read(*schema), 0)) return std::nullopt;
  }
  return demands;
}

}  // namespace stretto::grammar
