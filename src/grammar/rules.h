// A grammar being written, in XGrammar's EBNF.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

namespace stretto::grammar {

// In a grammar's alphabet, a marker that has a token is one of these bytes, and no other token holds them. So no string
// can hold a marker, and text that only looks like one is not taken for it.
enum MarkerByte : char { kCallOpen = 1, kCallClose, kStringQuote };
constexpr bool is_marker_byte(char byte) { return byte >= kCallOpen && byte <= kStringQuote; }

// The expression that matches exactly this UTF-8 text.
std::string literal(std::string_view text);

// The expression that matches any one of some expressions.
std::string choice(std::span<const std::string> expressions);

// The JSON string that stands for the expression `holes[index]` in a schema whose grammar goes to `Rules::adopt`.
std::string hole_name(size_t index);

class Rules {
 public:
  // A name that no other rule has.
  std::string new_name();
  void define(std::string_view head, std::string_view body);

  // Returns the name of a rule with this body.
  std::string add(const std::string& body);

  // Takes in a grammar that XGrammar printed, with `space` for its white space and its holes filled. Returns its root.
  std::string adopt(std::string_view printed, std::string_view space, std::span<const std::string> holes);

  // The two limits on the work of compiling. A part is any small piece of a schema; a text position is a place where
  // most of the vocabulary may follow, so that each token must be tried there. Both reject once they are used up.
  void spend_parts(size_t count);
  void spend_text_positions(size_t count, std::string_view keyword);

  const std::string& text() const { return text_; }

 private:
  std::string text_;
  std::map<std::string, std::string> names_;  // By body.
  int named_ = 0;
  size_t parts_ = 0;
  size_t text_positions_ = 0;
};

}  // namespace stretto::grammar
