// From JSON Schema to rules.
//
// XGrammar converts schemas, but passes over keywords that it does not know or that stand beside another, and knows one
// way to spell a string. So it is given a plain form of the schema, which has only what it enforces exactly: objects,
// arrays, choices, references and ranges. Keys, strings and listed values are holes there, filled with rules made here.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "grammar/keywords.h"
#include "grammar/rules.h"
#include "grammar/strings.h"

namespace stretto::grammar {

// How values are spelled.
struct Notation {
  Strings strings;
  std::string space;       // What may stand between two tokens of a value.
  bool bare_keys = false;  // Gemma's, which its template also sorts.
  std::string any_value;   // The rule, once there is one.
};

// Returns an expression for values that satisfy `schema`.
std::string add_schema(Rules& rules, Notation& notation, const Json& schema);

// The same for a function's arguments, which must be an object.
std::string add_arguments(Rules& rules, Notation& notation, const Json& schema);

struct Parameter {
  std::string name;
  bool required = false;
  std::string value;  // An expression.
};

// The arguments one by one, for calls in XML: a string is spelled by `bare_strings`, and any other value in `notation`.
std::vector<Parameter> add_parameters(Rules& rules, Notation& notation, Strings& bare_strings, const Json& schema);

}  // namespace stretto::grammar
