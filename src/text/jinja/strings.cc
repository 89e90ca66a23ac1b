#include "text/jinja/strings.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/unicode.h"

namespace stretto::jinja {
namespace {

// Removes characters from one side for as long as `drops` accepts them.
template <class Predicate>
Text drop_while(Arena& arena, Text text, Side side, Predicate drops) {
  while (!text.empty()) {
    arena.spend(1);
    const bool left = side == Side::kLeft;
    const Character character = left ? character_at(text.view(), 0) : character_before(text.view(), text.size());
    const size_t begin = left ? 0 : text.size() - character.size;
    if (!drops(character.code_point, text.view().substr(begin, character.size))) break;
    text = left ? text.from(character.size) : text.slice(0, begin);
  }
  return text;
}

// Takes the first or last word off `rest`; nullopt if only white space is left.
std::optional<Text> take_word(Arena& arena, Text& rest, Side from) {
  if (rest.empty()) return std::nullopt;
  const Text others = drop_while(arena, rest, from, [](char32_t c, std::string_view) { return !is_space(c); });
  const Text word = from == Side::kLeft ? rest.slice(0, rest.size() - others.size()) : rest.from(others.size());
  rest = strip(arena, others, from, std::nullopt);
  return word;
}

// Takes the first or last field and its separator off `rest`; nullopt if there is no separator.
std::optional<Text> take_field(Arena& arena, Text& rest, Side from, std::string_view separator) {
  const size_t at = from == Side::kLeft ? rest.find(arena, separator) : rest.find_last(arena, separator);
  if (at == Text::kNotFound) return std::nullopt;
  const Text before = rest.slice(0, at);
  const Text after = rest.from(at + separator.size());
  rest = from == Side::kLeft ? after : before;
  return from == Side::kLeft ? before : after;
}

bool is_line_break(char32_t code_point) {
  return std::u32string_view(U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029").find(code_point) != std::u32string_view::npos;
}

// `previous` is nullopt at the start of the text.
bool wants_capital(Casing casing, std::optional<char32_t> previous) {
  if (casing == Casing::kLower || casing == Casing::kUpper) return casing == Casing::kUpper;
  if (!previous || casing == Casing::kSentence) return !previous;
  if (casing == Casing::kPythonTitle) return !is_cased(*previous);
  return is_space(*previous) || std::u32string_view(U"-({[<").find(*previous) != std::u32string_view::npos;
}

}  // namespace

Text strip(Arena& arena, const Text& text, Side side, const std::optional<Text>& characters) {
  if (side == Side::kBoth) return strip(arena, strip(arena, text, Side::kLeft, characters), Side::kRight, characters);
  return drop_while(arena, text, side, [&](char32_t code_point, std::string_view bytes) {
    return characters ? characters->find(arena, bytes) != Text::kNotFound : is_space(code_point);
  });
}

List split(Arena& arena, const Text& text, Side from, const std::optional<Text>& separator, int64_t limit) {
  if (separator && separator->empty()) reject("cannot split at an empty separator");
  List parts;
  Text rest = separator ? text : strip(arena, text, from, std::nullopt);
  while (limit < 0 || std::ssize(parts) < limit) {
    const auto part = separator ? take_field(arena, rest, from, separator->view()) : take_word(arena, rest, from);
    if (!part) break;
    parts.append(arena, *part);
  }
  if (separator || !rest.empty()) parts.append(arena, rest);
  if (from == Side::kLeft) return parts;
  List in_order;
  for (size_t i = parts.size(); i-- > 0;) in_order.append(arena, parts[i]);
  return in_order;
}

Text replace(Arena& arena, const Text& text, const Text& old, const Text& replacement, int64_t limit) {
  Text result;
  size_t copied = 0;
  size_t search_from = 0;
  for (int64_t count = 0; limit < 0 || count < limit; ++count) {
    const size_t at = text.find(arena, old.view(), search_from);
    if (at == Text::kNotFound) break;
    result.append(arena, text.slice(copied, at));
    result.append(arena, replacement);
    search_from = copied = at + old.size();
    if (old.empty()) search_from += at < text.size() ? character_at(text.view(), at).size : 1;
  }
  if (copied == 0 && result.empty()) return text;
  result.append(arena, text.from(copied));
  return result;
}

List split_lines(Arena& arena, const Text& text, bool keep_ends) {
  List lines;
  for (Text rest = text; !rest.empty();) {
    const Text tail =
        drop_while(arena, rest, Side::kLeft, [](char32_t c, std::string_view) { return !is_line_break(c); });
    const size_t ending = tail.empty() ? 0 : tail.view().starts_with("\r\n") ? 2 : character_at(tail.view(), 0).size;
    lines.append(arena, rest.slice(0, rest.size() - tail.size() + (keep_ends ? ending : 0)));
    rest = tail.from(ending);
  }
  return lines;
}

Text change_case(Arena& arena, const Text& text, Casing casing) {
  arena.spend(text.size());
  Text result;
  std::optional<char32_t> previous;
  for (size_t at = 0; at < text.size();) {
    const Character character = character_at(text.view(), at);
    const size_t next = at + character.size;
    const bool is_final_sigma = character.code_point == U'\u03A3' && previous && is_cased(*previous) &&
                                (next == text.size() || !is_cased(character_at(text.view(), next).code_point));
    const std::string changed = wants_capital(casing, previous)
                                    ? upper_case(character.code_point)
                                    : lower_case(is_final_sigma ? U'\u03C2' : character.code_point);
    result.append(arena, changed, text.is_untrusted(at));
    previous = character.code_point;
    at = next;
  }
  return result;
}

Text join_texts(Arena& arena, const List& texts, const Text& separator) {
  arena.spend(texts.size());
  Text joined;
  for (size_t i = 0; i < texts.size(); ++i) {
    if (i > 0) joined.append(arena, separator);
    joined.append(arena, texts[i].text());
  }
  return joined;
}

Text repeat(Arena& arena, const Text& text, int64_t times) {
  Text result;
  for (int64_t i = 0; i < times && !text.empty(); ++i) result.append(arena, text);
  return result;
}

Text escape_html(Arena& arena, const Text& text) {
  Text result;
  for (size_t at = 0; at < text.size(); ++at) {
    std::string_view escaped = text.view().substr(at, 1);
    switch (escaped[0]) {
      case '&': escaped = "&amp;"; break;
      case '<': escaped = "&lt;"; break;
      case '>': escaped = "&gt;"; break;
      case '"': escaped = "&#34;"; break;
      case '\'': escaped = "&#39;"; break;
      default: break;
    }
    result.append(arena, escaped, text.is_untrusted(at));
  }
  return result;
}

bool is_all_in_case(Arena& arena, const Text& text, Casing casing) {
  bool found = false;
  const Text rest = drop_while(arena, text, Side::kLeft, [&](char32_t code_point, std::string_view) {
    found |= is_cased(code_point);
    return !(casing == Casing::kLower ? is_upper(code_point) : is_lower(code_point));
  });
  return found && rest.empty();
}

}  // namespace stretto::jinja
