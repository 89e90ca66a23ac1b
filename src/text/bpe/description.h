#pragma once

#include <string_view>
#include <vector>

#include "text/bpe/added_tokens.h"
#include "text/bpe/decoder.h"
#include "text/bpe/model.h"
#include "text/bpe/normalizer.h"
#include "text/bpe/pre_tokenizer.h"

namespace stretto::bpe {

// The special tokens that the post-processor puts around a text.
struct Frame {
  std::vector<Token> before;
  std::vector<Token> after;
};

// What tokenizer.json says. Its truncation and padding are not read: transformers too turns them off unless asked.
struct Description {
  std::vector<AddedToken> added_tokens;
  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  TokenStrings tokens;
  MergeList merges;
  ModelOptions model_options;
  Frame frame;
  Decoder decoder;
};

// Throws for a damaged file, and names any part that is not supported.
Description read_description(std::string_view tokenizer_json);

}  // namespace stretto::bpe
