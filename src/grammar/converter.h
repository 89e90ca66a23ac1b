// XGrammar's converters. They are defined in grammar.cc, the one file that includes its headers.
#pragma once

#include <optional>
#include <string>

namespace stretto::grammar {

// Objects have only their listed properties, and any white space may stand between tokens.
std::string schema_to_ebnf(const std::string& schema);

// Why a regular expression cannot serve as the inside of a JSON string, if it cannot.
std::optional<std::string> find_regex_fault(const std::string& regex);

}  // namespace stretto::grammar
