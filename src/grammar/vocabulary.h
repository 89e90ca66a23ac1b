// The model's tokens as a grammar sees them.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/matching/alphabet.h"
#include "text/reply_syntax.h"
#include "text/tokenizer.h"

namespace stretto::grammar {

class Vocabulary {
 public:
  // `size` is the model's, which may differ from the tokenizer's.
  Vocabulary(const Tokenizer& tokenizer, const ReplySyntax& syntax, int size);

  int size() const { return size_; }
  Token marker(MarkerByte byte) const { return marker_tokens_[byte]; }  // kNoToken if the model has none.
  const MarkerTexts& marker_texts() const { return marker_texts_; }

  // These are in the grammar's alphabet.
  const ReplySyntax& syntax() const { return syntax_; }
  std::string bytes(Token token) const;

  // The tokens of as much of `text` as the tokenizer spells exactly.
  std::vector<Token> encode(std::string_view text) const;

 private:
  const Tokenizer& tokenizer_;
  int size_;
  ReplySyntax syntax_;
  std::array<Token, kOpaque + 1> marker_tokens_{};
  MarkerTexts marker_texts_;
};

}  // namespace stretto::grammar
