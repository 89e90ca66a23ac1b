// Rules for strings, in each of the ways that a reply may quote them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "grammar/rules.h"

namespace stretto::grammar {

enum class Quoting {
  kJson,
  kMarkers,  // Between two of Gemma's quote markers, with no escapes.
  kBare,     // All of an XML parameter's text.
};

class Strings {
 public:
  // `quote` is the expression on either side of a string.
  Strings(Rules& rules, Quoting quoting, std::string quote);

  // Each returns an expression. Lengths are in code points.
  std::string exactly(const std::string& text) const;
  std::string matching(std::string_view regex);
  std::string of_length(int least, std::optional<int> most);

 private:
  std::string step(const std::string& next);
  std::string unlimited();
  std::string up_to(int most);

  Rules& rules_;
  Quoting quoting_;
  std::string quote_;
  std::string unlimited_;
  std::map<int, std::string> up_to_;
  std::map<std::pair<int, std::optional<int>>, std::string> of_length_;
};

}  // namespace stretto::grammar
