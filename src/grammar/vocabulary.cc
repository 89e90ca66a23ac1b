#include "grammar/vocabulary.h"

#include <algorithm>
#include <utility>

#include "text/utf8.h"

namespace stretto::grammar {

Vocabulary::Vocabulary(const Tokenizer& tokenizer, const ReplySyntax& syntax, int size)
    : tokenizer_(tokenizer), size_(size), syntax_(syntax) {
  marker_tokens_.fill(kNoToken);
  const auto respell = [&](std::string& text, MarkerByte byte) {
    const Token token = text.empty() ? kNoToken : tokenizer.find(text).value_or(kNoToken);
    if (token == kNoToken || token >= size) return;
    marker_tokens_[byte] = token;
    marker_texts_[byte] = std::exchange(text, std::string(1, byte));
  };
  respell(syntax_.call_open, kCallOpen);
  respell(syntax_.call_close, kCallClose);
  respell(syntax_.string_quote, kStringQuote);
  respell(syntax_.arguments_open, kArguments);
  respell(syntax_.id_open, kCallId);
  respell(syntax_.thought_open, kThoughtOpen);
  respell(syntax_.thought_close, kThoughtClose);
}

std::string Vocabulary::bytes(Token token) const {
  if (const auto* marker = std::ranges::find(marker_tokens_, token); marker != marker_tokens_.end()) {
    return {static_cast<char>(marker - marker_tokens_.begin())};
  }
  const std::string_view text =
      token < tokenizer_.size() && !tokenizer_.is_special(token) ? tokenizer_.bytes(token) : "";
  return text.empty() || std::ranges::any_of(text, is_marker_byte) ? std::string{kOpaque} : std::string(text);
}

std::vector<Token> Vocabulary::encode(std::string_view text) const {
  std::vector<Token> tokens;
  while (!text.empty()) {
    if (is_marker_byte(text[0])) {
      if (marker_tokens_[text[0]] == kNoToken) break;
      tokens.push_back(marker_tokens_[text[0]]);
      text.remove_prefix(1);
      continue;
    }
    const auto* end = std::ranges::find_if(text, is_marker_byte);
    const size_t plain = valid_utf8_size(text.substr(0, end - text.begin()));
    if (plain == 0) break;
    const size_t before = text.size();
    for (const Token token : tokenizer_.encode(MarkedText{std::string(text.substr(0, plain)), {{0, plain}}})) {
      const std::string spelled = bytes(token);
      if (token >= size_ || !text.starts_with(spelled)) return tokens;
      tokens.push_back(token);
      text.remove_prefix(spelled.size());
    }
    if (text.size() == before) break;
  }
  return tokens;
}

}  // namespace stretto::grammar
