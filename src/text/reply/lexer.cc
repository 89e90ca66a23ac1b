#include "text/reply/lexer.h"

#include <algorithm>
#include <string_view>

namespace stretto::reply {

Lexer::Lexer(const Tokenizer& tokenizer, const ReplySyntax& syntax, bool skip_special_tokens)
    : decoder_(tokenizer, skip_special_tokens) {
  const auto add = [&](Marker marker, const std::string& text) {
    if (!text.empty()) spellings_.push_back({marker, text, tokenizer.find(text).value_or(kNoToken)});
  };
  add(Marker::kThoughtOpen, syntax.thought_open);
  add(Marker::kThoughtClose, syntax.thought_close);
  add(Marker::kCallOpen, syntax.call_open);
  add(Marker::kCallClose, syntax.call_close);
  add(Marker::kStringQuote, syntax.string_quote);
  add(Marker::kCallPart, syntax.arguments_open);
  add(Marker::kCallPart, syntax.id_open);
}

const Lexer::Spelling* Lexer::spelling_of(Token token) const {
  const auto found = std::ranges::find(spellings_, token, &Spelling::token);
  return token == kNoToken || found == spellings_.end() ? nullptr : &*found;
}

std::vector<Piece> Lexer::push(Token token) {
  const Spelling* spelling = spelling_of(token);
  const std::string text = decoder_.push(token);
  // Before a marker there may be U+FFFD, for a character that it cut short.
  const bool shows_marker = spelling != nullptr && text.ends_with(spelling->text);
  held_.append(text, 0, text.size() - (shows_marker ? spelling->text.size() : 0));
  std::vector<Piece> pieces = split_held(/*may_grow=*/spelling == nullptr);
  if (spelling != nullptr) pieces.push_back({spelling->marker, shows_marker ? spelling->text : "", spelling->text});
  return pieces;
}

std::vector<Piece> Lexer::finish() {
  held_ += decoder_.flush();
  return split_held(/*may_grow=*/false);
}

std::vector<Piece> Lexer::split_held(bool may_grow) {
  std::vector<Piece> pieces;
  const auto take = [&](Marker marker, size_t size) {
    if (size > 0) pieces.push_back({marker, held_.substr(0, size), held_.substr(0, size)});
    held_.erase(0, size);
  };
  while (true) {
    size_t plain = held_.size();
    const Spelling* found = nullptr;
    for (const Spelling& spelling : spellings_) {
      for (size_t at = 0; spelling.token == kNoToken && at < plain; ++at) {
        const std::string_view rest = std::string_view(held_).substr(at);
        const bool is_whole = rest.starts_with(spelling.text);
        if (!is_whole && !(may_grow && spelling.text.starts_with(rest))) continue;
        plain = at;
        found = is_whole ? &spelling : nullptr;
      }
    }
    take(Marker::kNone, plain);
    if (found == nullptr) return pieces;
    take(found->marker, found->text.size());
  }
}

}  // namespace stretto::reply
