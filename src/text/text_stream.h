#pragma once

#include <string>

#include "base/token.h"
#include "text/tokenizer.h"

namespace stretto {

// Decodes token by token. Every piece is valid UTF-8, and the pieces add up to Tokenizer::decode.
class TextStream {
 public:
  // The tokenizer must outlive the stream.
  TextStream(const Tokenizer& tokenizer, bool skip_special_tokens)
      : tokenizer_(&tokenizer), skip_special_tokens_(skip_special_tokens) {}

  // Returns the characters that the token completes.
  std::string push(Token token);

  // Returns U+FFFD if a character is unfinished, else nothing. The stream may go on afterwards.
  std::string flush();

 private:
  const Tokenizer* tokenizer_;
  bool skip_special_tokens_;
  bool started_ = false;
  std::string unfinished_;  // The first bytes of a character.
};

}  // namespace stretto
