#pragma once

#include <cstddef>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/ascii.h"
#include "text/reply_parser.h"
#include "text/stop_strings.h"
#include "text/text_stream.h"

namespace stretto::reply {

enum class Marker { kNone, kThoughtOpen, kThoughtClose, kCallOpen, kCallClose, kStringQuote };

// A marker, or text between markers. The views are valid until the lexer is next used.
struct Piece {
  Marker marker;
  std::string_view shown;    // What plain decoding gives: nothing for a special token that is skipped.
  std::string_view spelled;  // The text in any case.
};

// Decodes a reply, applies the stop strings and finds the markers. A marker that has a token is known by that token
// alone, so a model can quote its text; any other is searched for in the text.
class Lexer {
 public:
  Lexer(const Tokenizer& tokenizer, const ReplySyntax& syntax, bool skip_special_tokens, std::vector<std::string> stop);

  void push(Token token);
  void finish();

  // Takes the next piece that later tokens cannot change, if there is one.
  std::optional<Piece> next();

  bool is_marker(Token token) const { return spelling_of(token) != nullptr; }
  bool stopped() const { return stop_strings_.stopped(); }
  const std::string& stop_string() const { return stop_strings_.match(); }

 private:
  struct Spelling {
    Marker marker;
    std::string text;
    Token token;  // Or kNoToken.
  };

  // Where a marker token lies in the decoded reply.
  struct Sighting {
    size_t begin;
    size_t size;
    const Spelling* spelling;
  };

  const Spelling* spelling_of(Token token) const;
  void add_text(std::string_view text);
  std::string_view take(size_t size);
  std::optional<Piece> next_text(std::string_view text, bool may_grow);

  std::vector<Spelling> spellings_;
  TextStream decoder_;
  StopStrings stop_strings_;
  std::deque<Sighting> sightings_;
  size_t decoded_bytes_ = 0;
  size_t taken_bytes_ = 0;
  std::string released_;  // What the stop strings have let through, from `taken_bytes_` on.
  std::string taken_;
  bool finished_ = false;
};

}  // namespace stretto::reply
