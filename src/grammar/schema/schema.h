// From JSON Schema to rules. The rules match only valid values, though not every valid one.
#pragma once

#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "grammar/rules.h"
#include "grammar/schema/strings.h"

namespace stretto::grammar {

// How values are spelled.
struct Notation {
  Strings strings;
  std::string space;       // What may stand between two tokens of a value.
  bool bare_keys = false;  // Gemma's, which its template also sorts.
  std::string any_value;   // The rule, once there is one.
};

// A `strict` schema is enforced in full or rejected. Of any other, the keywords that cannot be enforced are passed
// over.
struct Schema {
  const Json& json;
  bool strict = true;
};

// Returns an expression for values that satisfy `schema`.
std::string add_schema(Rules& rules, Notation& notation, const Schema& schema);

// The same for a function's arguments, which must be an object.
std::string add_arguments(Rules& rules, Notation& notation, const Schema& schema);

// An expression for any object. It never rejects.
std::string add_any_object(Rules& rules, Notation& notation);

struct Parameter {
  std::string name;
  bool required = false;
  std::string value;  // An expression.
};

// The arguments one by one, for calls in XML: a string is spelled by `bare_strings`, and any other value in `notation`.
std::vector<Parameter> add_parameters(Rules& rules, Notation& notation, const Strings& bare_strings,
                                      const Schema& schema);

}  // namespace stretto::grammar
