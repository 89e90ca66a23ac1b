// Finds what a `$ref` points to within one schema document.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "base/json_fwd.h"

namespace stretto::grammar {

class References {
 public:
  explicit References(const Json& root);

  // The target of the `$ref` of `schema`, or null if it lies outside the document. Nothing is ever fetched.
  const Json* resolve(const Json& schema) const;

 private:
  void index(const Json& value, const Json* resource);

  // A resource is the root, or a schema that has an address of its own. A fragment is relative to one.
  const Json& root_;
  const char* id_keyword_;
  std::map<const Json*, const Json*> resource_of_;  // For each schema that has a `$ref`.
  std::map<std::string, const Json*> resources_;    // By address.
  std::map<std::pair<const Json*, std::string>, const Json*> anchors_;
};

}  // namespace stretto::grammar
