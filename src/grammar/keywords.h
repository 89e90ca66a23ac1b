// What one schema demands of a value, gathered from its own keywords and those of its `$ref` and `allOf`.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json_fwd.h"
#include "grammar/rules.h"

namespace stretto::grammar {

inline constexpr int kMaxSchemaDepth = 64;

enum TypeBits : unsigned {
  kObject = 1,
  kArray = 2,
  kString = 4,
  kInteger = 8,
  kFraction = 16,  // The numbers that are not integers.
  kBoolean = 32,
  kNull = 64,
  kAnyType = 127,
};

// It points into the schema. Annotations and unknown keywords demand nothing, and are left out.
struct Keywords {
  const Json* find(std::string_view keyword) const;

  // A keyword whose value is a count. One too large for an int is cut to the largest.
  std::optional<int> count(std::string_view keyword) const;

  // The values that `enum`, `const` and `type` leave, if either of the first two is there.
  std::optional<std::vector<const Json*>> listed_values() const;

  // The types that the other keywords are about.
  unsigned implied_types() const;

  bool operator==(const Keywords&) const = default;

  unsigned types = kAnyType;
  std::vector<std::pair<std::string_view, const Json*>> properties;
  bool lists_properties = false;
  std::set<std::string_view> required;
  std::map<std::string_view, const Json*> others;
};

// Reads the schemas within one root schema, and rejects every keyword that cannot be enforced.
class KeywordReader {
 public:
  KeywordReader(const Json& root, Rules& rules) : root_(root), rules_(rules) {}

  // What `schema` demands on top of `keywords`.
  Keywords read(const Json& schema, Keywords keywords = {});

  // The target of a schema that is nothing but a `$ref`, or else null.
  const Json* plain_reference(const Json& schema);

 private:
  void merge(const Json& schema, Keywords& keywords, int depth);
  void merge_properties(const Json& properties, Keywords& keywords);
  const Json& resolve(const Json& reference);

  const Json& root_;
  Rules& rules_;
};

}  // namespace stretto::grammar
