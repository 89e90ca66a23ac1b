#pragma once

#include <string>
#include <vector>

#include "text/reply_syntax.h"
#include "text/text_stream.h"

namespace stretto::reply {

enum class Marker { kNone, kThoughtOpen, kThoughtClose, kCallOpen, kCallClose, kStringQuote, kCallPart };

// A marker, or text between markers.
struct Piece {
  Marker marker;
  std::string shown;    // What plain decoding gives: nothing for a special token that is skipped.
  std::string spelled;  // The text in any case.
};

// Decodes a reply and finds the markers. A marker that has a token is known by that token alone, so a model can quote
// its text; any other is searched for in the text.
class Lexer {
 public:
  Lexer(const Tokenizer& tokenizer, const ReplySyntax& syntax, bool skip_special_tokens);

  // Each returns the pieces that later tokens cannot change.
  std::vector<Piece> push(Token token);
  std::vector<Piece> finish();

  bool is_marker(Token token) const { return spelling_of(token) != nullptr; }

 private:
  struct Spelling {
    Marker marker;
    std::string text;
    Token token;  // Or kNoToken.
  };

  const Spelling* spelling_of(Token token) const;
  std::vector<Piece> split_held(bool may_grow);

  std::vector<Spelling> spellings_;
  TextStream decoder_;
  std::string held_;  // It may be the start of a marker that has no token.
};

}  // namespace stretto::reply
