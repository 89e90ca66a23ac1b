// What all the schemas for one value demand of it together.
#pragma once

#include <compare>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json_fwd.h"
#include "grammar/rules.h"
#include "grammar/schema/numbers.h"
#include "grammar/schema/references.h"

namespace stretto::grammar {

inline constexpr int kMaxSchemaDepth = 64;

enum TypeBits : unsigned {
  kObject = 1,
  kArray = 2,
  kString = 4,
  kInteger = 8,
  kFraction = 16,  // The numbers that are not integers.
  kNumber = kInteger | kFraction,
  kBoolean = 32,
  kNull = 64,
  kAnyType = 127,
};

unsigned type_of(const Json& value);

// Null if the schema lacks the keyword.
const Json* find_keyword(const Json& schema, std::string_view keyword);

// A keyword that can be met in several ways: anyOf, oneOf, if, or one key's entry among dependencies.
struct Branching {
  const Json* schema;
  std::string_view keyword;
  std::string_view key;

  auto operator<=>(const Branching&) const = default;  // NOLINT(modernize-use-nullptr): the implicit 0 is no pointer.
};

struct Counts {
  int least = 0;
  int most = kUnbounded;
};

// It points into the schemas. `$ref` and `allOf` have been followed, and annotations are left out.
struct Demands {
  std::vector<const Json*> values_of(std::string_view keyword) const;
  Counts counts(std::string_view min_keyword, std::string_view max_keyword) const;
  NumberDemands range() const;

  // The values that an `enum` or `const` lists, if there is one. Other keywords may rule some of them out.
  std::optional<std::vector<const Json*>> listed_values() const;

  auto operator<=>(const Demands&) const = default;  // NOLINT(modernize-use-nullptr): the implicit 0 is no pointer.

  unsigned types = kAnyType;
  unsigned implied_types = 0;         // Those that the keywords are about.
  std::vector<const Json*> schemas;   // Those that have keywords of their own.
  std::vector<Branching> branchings;  // Not yet decided.
  std::vector<const Json*> excluded;  // Schemas that the value must fail.

  // If it is an object.
  std::set<std::string_view> required;
  std::set<std::string_view> absent;
  std::vector<std::pair<std::string_view, const Json*>> excluded_members;
};

// Reads the schemas of one document.
class SchemaReader {
 public:
  // Unless `strict`, what cannot be enforced is passed over.
  SchemaReader(const Json& root, Rules& rules, bool strict) : references_(root), rules_(rules), strict_(strict) {}

  // What `schema` demands on top of `demands`.
  Demands read(const Json& schema, Demands demands = {});

  // The ways to meet the first of the branchings.
  std::vector<Demands> branches(Demands demands);

  // What is demanded of an object's member or an array's item.
  Demands member(const Demands& object, std::string_view key);
  Demands item(const Demands& array, size_t index);
  static size_t tuple_size(const Demands& array);  // The items from here on are all alike.

  // For the members whose keys are not listed, and match `pattern` of all in `patternProperties`, or none if it is
  // null.
  Demands unlisted_member(const Demands& object, const std::string* pattern);
  Demands key_names(const Demands& object);

  bool admits(const Demands& demands, const Json& value, int depth = 0);

  // Whether the pattern can be enforced.
  bool check_pattern(const std::string& pattern);

  // Rejects, unless the schema is not strict.
  void cannot_enforce(const std::string& message) const;
  bool strict() const { return strict_; }

  // For a schema that is made up on the way. It lives as long as the reader.
  const Json& keep(Json schema);

 private:
  void merge(const Json& schema, Demands& demands, int depth);
  void merge_keyword(const Json& schema, const std::string& keyword, const Json& value, Demands& demands);
  Demands members_where(const Demands& object, const std::string_view* key,
                        const std::function<bool(const std::string& pattern)>& matches);
  bool admits_parts(const Demands& demands, const Json& value, int depth);
  bool found_in(const std::string& pattern, std::string_view text);

  References references_;
  Rules& rules_;
  bool strict_;
  const Json* branching_schema_ = nullptr;  // While its branches are read.
  std::map<std::string, bool> checked_patterns_;
  std::deque<std::shared_ptr<const Json>> kept_;
};

}  // namespace stretto::grammar
