// Added tokens are found in the text before it is cut into words.
#pragma once

#include <bitset>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "text/marked_text.h"

namespace stretto::bpe {

struct AddedToken {
  Token id = kNoToken;
  std::string content;
  bool special = false;
  bool normalized = false;   // Searched for after normalization rather than before.
  bool single_word = false;  // Not found inside a word.
  bool lstrip = false;       // Takes the white space before it.
  bool rstrip = false;       // Takes the white space after it.

  // Whether it structures a conversation, so that a message must not be able to produce it. Checkpoints leave markup
  // such as <think> unmarked to keep it in decoded text, but also add runs of blanks and HTML tags, which are text.
  bool is_control() const;
};

// A stretch of ordinary text and the added token after it, which is kNoToken at the end of the text.
struct Stretch {
  ByteRange text;
  Token token = kNoToken;
};

// Finds the leftmost, then longest, of a set of added tokens.
class AddedTokenFinder {
 public:
  explicit AddedTokenFinder(std::vector<AddedToken> tokens);

  // A control token that touches an untrusted range is passed over.
  std::vector<Stretch> split(const MarkedText& text) const;

 private:
  const AddedToken* longest_at(const MarkedText& text, size_t at) const;

  std::vector<AddedToken> tokens_;  // Sorted by content, so that those with a common prefix are neighbours.
  std::bitset<256> first_bytes_;
};

}  // namespace stretto::bpe
