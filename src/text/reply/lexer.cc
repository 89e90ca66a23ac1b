#include "text/reply/lexer.h"

#include <algorithm>
#include <utility>

namespace stretto::reply {

Lexer::Lexer(const Tokenizer& tokenizer, const ReplySyntax& syntax, bool skip_special_tokens,
             std::vector<std::string> stop)
    : decoder_(tokenizer, skip_special_tokens), stop_strings_(std::move(stop)) {
  const auto add = [&](Marker marker, const std::string& text) {
    if (!text.empty()) spellings_.push_back({marker, text, tokenizer.find(text).value_or(kNoToken)});
  };
  add(Marker::kThoughtOpen, syntax.thought_open);
  add(Marker::kThoughtClose, syntax.thought_close);
  add(Marker::kCallOpen, syntax.call_open);
  add(Marker::kCallClose, syntax.call_close);
  add(Marker::kStringQuote, syntax.string_quote);
}

const Lexer::Spelling* Lexer::spelling_of(Token token) const {
  const auto found = std::ranges::find(spellings_, token, &Spelling::token);
  return token == kNoToken || found == spellings_.end() ? nullptr : &*found;
}

void Lexer::add_text(std::string_view text) {
  decoded_bytes_ += text.size();
  released_ += stop_strings_.push(text);
}

void Lexer::push(Token token) {
  if (stopped()) return;
  const Spelling* spelling = spelling_of(token);
  const std::string text = decoder_.push(token);
  if (spelling != nullptr) {
    // The text may begin with U+FFFD for a character that the marker cut short.
    const size_t size = text.ends_with(spelling->text) ? spelling->text.size() : 0;
    sightings_.push_back({decoded_bytes_ + text.size() - size, size, spelling});
  }
  add_text(text);
}

void Lexer::finish() {
  add_text(decoder_.flush());
  released_ += stop_strings_.flush();
  finished_ = true;
}

std::string_view Lexer::take(size_t size) {
  taken_.assign(released_, 0, size);
  released_.erase(0, size);
  taken_bytes_ += size;
  return taken_;
}

std::optional<Piece> Lexer::next() {
  const bool ended = finished_ || stopped();
  if (sightings_.empty()) return next_text(released_, !ended);

  const Sighting sighting = sightings_.front();
  const size_t distance = sighting.begin - taken_bytes_;
  if (distance + sighting.size > released_.size()) {
    if (!ended) return next_text(std::string_view(released_).substr(0, distance), true);
    sightings_.clear();  // The stop string begins before this marker ends.
    return next_text(released_, false);
  }
  if (distance > 0) return next_text(std::string_view(released_).substr(0, distance), false);
  sightings_.pop_front();
  return Piece{sighting.spelling->marker, take(sighting.size), sighting.spelling->text};
}

// `text` is the start of `released_`, with no marker token in it.
std::optional<Piece> Lexer::next_text(std::string_view text, bool may_grow) {
  size_t plain = text.size();
  for (const Spelling& spelling : spellings_) {
    if (spelling.token != kNoToken) continue;
    if (text.starts_with(spelling.text)) return Piece{spelling.marker, take(spelling.text.size()), spelling.text};
    for (size_t at = 0; at < plain; ++at) {
      const std::string_view rest = text.substr(at);
      if (rest.starts_with(spelling.text) || (may_grow && spelling.text.starts_with(rest))) plain = at;
    }
  }
  if (plain == 0) return std::nullopt;
  const std::string_view shown = take(plain);
  return Piece{Marker::kNone, shown, shown};
}

}  // namespace stretto::reply
