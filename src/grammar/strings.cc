#include "grammar/strings.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"

namespace stretto::grammar {
namespace {

// Up to here a length is counted by a chain of rules, which costs time to compile and none to run. Above, XGrammar
// counts, which is the other way around, and takes an escape for the characters that spell it.
constexpr int kLongestChain = 64;

// Without the surrogates, whose bytes would decode to several replacement characters.
constexpr std::string_view kBeyondAscii = R"(\u0080-\ud7ff\ue000-\U0010ffff)";

std::string plain_character(Quoting quoting) {
  switch (quoting) {
    case Quoting::kJson: return strformat(R"([ !#-\u005b\u005d-\u007f{}])", kBeyondAscii);
    case Quoting::kMarkers: return strformat(R"([\t-\u007f{}])", kBeyondAscii);
    case Quoting::kBare: return strformat(R"([\t-;=-\u007f{}])", kBeyondAscii);
  }
  return {};
}

// After the backslash. Surrogates come only in pairs.
constexpr const char* kEscape = R"([\u0022\u005c/bfnrt] | "u" ([0-9a-cA-CefEF] [0-9a-fA-F] | [dD] [0-7] | )"
                                R"([dD] [89abAB] [0-9a-fA-F] [0-9a-fA-F] "\\u" [dD] [c-fC-F]) [0-9a-fA-F] [0-9a-fA-F])";

}  // namespace

Strings::Strings(Rules& rules, Quoting quoting, std::string quote)
    : rules_(rules), quoting_(quoting), quote_(std::move(quote)) {}

std::string Strings::exactly(const std::string& text) const {
  if (quoting_ == Quoting::kJson) return literal(dump_json(text));
  if (std::ranges::any_of(text, [](unsigned char c) { return c < '\t'; }) ||
      (quoting_ == Quoting::kBare && text.find("</parameter>") != std::string::npos)) {
    reject("enum or const cannot be enforced: this model's tool calls cannot spell one of its strings");
  }
  return strformat("{0} {1} {0}", quote_, literal(text));
}

// With `json_string`, nothing in it matches a character that JSON would escape, so it serves every quoting.
std::string Strings::matching(std::string_view regex) {
  if (regex.empty()) return exactly("");
  return strformat("{0} {1} {0}", quote_, rules_.add(strformat("Regex({}, json_string=true)", literal(regex))));
}

// One character, and then `next`.
std::string Strings::step(const std::string& next) {
  std::string body = plain_character(quoting_) + ' ' + next;
  if (quoting_ == Quoting::kJson) body += strformat(R"( | "\\" {} {})", rules_.add(kEscape), next);
  return body;
}

// The rest of a string, as is `up_to`. The closing quote is in the same rule as the characters, so that XGrammar can
// judge nearly all tokens when it compiles.
std::string Strings::unlimited() {
  if (!unlimited_.empty()) return unlimited_;
  unlimited_ = rules_.new_name();
  if (quoting_ == Quoting::kBare) {
    rules_.define(unlimited_, strformat(R"(TagDispatch(loop_after_dispatch=false, excludes=("</parameter>", {}, {})))",
                                        literal(std::string(1, kCallOpen)), literal(std::string(1, kCallClose))));
  } else {
    rules_.define(unlimited_, quote_ + " | " + step(unlimited_));
  }
  return unlimited_;
}

std::string Strings::up_to(int most) {
  if (most == 0) return quote_;
  if (const auto known = up_to_.find(most); known != up_to_.end()) return known->second;
  rules_.spend_text_positions(most <= kLongestChain ? 1 : 3, "maxLength");
  if (most <= kLongestChain) return up_to_[most] = rules_.add(quote_ + " | " + step(up_to(most - 1)));

  const std::string run = plain_character(quoting_) + '*';
  const std::string name = rules_.new_name();
  rules_.define(strformat("{}[max_chars={}]", name, most),
                quoting_ == Quoting::kJson ? strformat(R"({0} ("\\" {1} {0})*)", run, rules_.add(kEscape)) : run);
  return up_to_[most] = name + ' ' + quote_;
}

std::string Strings::of_length(int least, std::optional<int> most) {
  std::string& rest = of_length_[{least, most}];
  if (rest.empty()) {
    rules_.spend_text_positions(least, "minLength");
    rest = most ? up_to(*most - least) : unlimited();
    for (int i = 0; i < least; ++i) rest = rules_.add(step(rest));
  }
  return quote_ + ' ' + rest;
}

}  // namespace stretto::grammar
