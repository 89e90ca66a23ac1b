#include "grammar/schema/strings.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "grammar/regex/regex.h"

namespace stretto::grammar {

Strings::Strings(Rules& rules, Quoting quoting, std::string quote)
    : rules_(rules), quoting_(quoting), quote_(std::move(quote)) {
  if (quoting == Quoting::kBare) delimiters_ = {"</parameter>", "<parameter="};
  if (quote_.size() > 1) delimiters_ = {quote_};
}

std::optional<std::string> Strings::exactly(const std::string& text) const {
  if (quoting_ == Quoting::kJson) return literal(dump_json(text));
  const auto is_inside = [&](const std::string& delimiter) { return text.find(delimiter) != std::string::npos; };
  if (std::ranges::any_of(text, [](unsigned char c) { return c < '\t'; }) ||
      std::ranges::any_of(delimiters_, is_inside)) {
    return std::nullopt;
  }
  return literal(quote_ + text + quote_);
}

// A closing quote of one byte is part of the terminal, so that few tokens run past its end.
std::optional<std::string> Strings::meeting(const StringDemands& demands) const {
  const auto make = [&](Terms& terms) {
    Terms::Term term = Terms::kAnything;
    const auto exclude = [&](Terms::Term other) { term = terms.both(term, terms.complement(other)); };
    for (const std::string& pattern : demands.patterns) {
      term = terms.both(term, read_regex(terms, pattern, Anchoring::kSearch));
    }
    for (const std::string& pattern : demands.excluded_patterns)
      exclude(read_regex(terms, pattern, Anchoring::kSearch));
    for (const std::string& value : demands.excluded_values) exclude(terms.text(value));
    for (const std::string& delimiter : delimiters_) exclude(terms.containing(terms.text(delimiter)));
    if (quoting_ != Quoting::kJson) exclude(terms.containing(terms.chars({{0, '\t' - 1}})));
    return term;
  };
  const Json key =
      Json::array({static_cast<int>(quoting_), demands.patterns, demands.excluded_patterns, demands.excluded_values});
  Language language;
  try {
    language = rules_.language(dump_json(key), make);
  } catch (const Error& error) {
    reject("pattern cannot be enforced: {}", error.what());
  }
  const char closer = quote_.size() == 1 ? quote_[0] : '\0';
  const Encoding encoding = quoting_ == Quoting::kJson ? Encoding::kJson : Encoding::kUtf8;
  std::optional<std::string> content = rules_.terminal(language, {encoding, closer, demands.least, demands.most});
  if (!content || quote_.empty()) return content;
  return literal(quote_) + ' ' + *content + (closer != 0 ? "" : ' ' + literal(quote_));
}

}  // namespace stretto::grammar
