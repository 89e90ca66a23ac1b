#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "text/marked_text.h"

namespace stretto::bpe {

// What tokenizer.json splits on or replaces: a literal string or a regular expression.
class Pattern {
 public:
  static Pattern literal(std::string text);

  // `source` is in Oniguruma's syntax. What PCRE2 would read differently is translated or refused.
  static Pattern regex(std::string_view source);

  // Visits the non-empty matches in valid UTF-8, from left to right.
  void for_each_match(std::string_view text, const std::function<void(ByteRange)>& visit) const;

 private:
  class Regex;

  std::string literal_;
  std::shared_ptr<const Regex> regex_;
};

}  // namespace stretto::bpe
