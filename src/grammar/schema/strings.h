// Rules for strings, in each of the ways that a reply may quote them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "grammar/rules.h"

namespace stretto::grammar {

enum class Quoting {
  kJson,
  kMarkers,  // Between two of Gemma's quote markers, with no escapes.
  kBare,     // All of an XML parameter's text.
};

struct StringDemands {
  std::vector<std::string> patterns;           // Each is found in the string,
  std::vector<std::string> excluded_patterns;  // and none of these.
  std::vector<std::string> excluded_values;
  int least = 0;  // In code points.
  int most = kUnbounded;
};

class Strings {
 public:
  // `quote` is on either side of a string, in the grammar's alphabet.
  Strings(Rules& rules, Quoting quoting, std::string quote);

  // Each returns an expression, or nothing if no such string can be written.
  std::optional<std::string> exactly(const std::string& text) const;
  std::optional<std::string> meeting(const StringDemands& demands) const;

  std::string any() const { return meeting({}).value_or(""); }

 private:
  Rules& rules_;
  Quoting quoting_;
  std::string quote_;
  std::vector<std::string> delimiters_;  // The texts that would end the string, or confuse its reader.
};

}  // namespace stretto::grammar
