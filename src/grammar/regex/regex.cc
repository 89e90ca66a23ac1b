#include "grammar/regex/regex.h"

#include <utf8proc.h>

#include <cctype>
#include <charconv>
#include <optional>
#include <string>

#include "base/error.h"
#include "text/utf8.h"

namespace stretto::grammar {
namespace {

using Term = Terms::Term;

constexpr size_t kMaxRegexBytes = 8192;
constexpr int kMaxGroupDepth = 32;
constexpr size_t kAbsent = std::string_view::npos;

[[noreturn]] void refuse(std::string_view feature) { reject("it has {}", feature); }

// An anchor or a look-ahead depends on what is around it, so the parts that hold one stay a tree until that is known.
struct Part {
  enum class Kind { kPlain, kSequence, kChoice, kStart, kEnd, kAhead, kNotAhead };
  Kind kind = Kind::kPlain;
  Term term = Terms::kEmpty;  // If it is plain.
  std::vector<Part> parts;

  bool is_plain() const { return kind == Kind::kPlain; }
};

// The characters whose Unicode general category begins with `name`.
CharSet category_chars(std::string_view name) {
  static const std::map<std::string_view, CharSet> by_category = [] {
    std::map<std::string_view, CharSet> sets;
    for (char32_t first = 0, c = 1; c <= kLastChar + 1; ++c) {
      const auto category_of = [](char32_t at) { return utf8proc_category(static_cast<utf8proc_int32_t>(at)); };
      if (c <= kLastChar && category_of(c) == category_of(first)) continue;
      sets[utf8proc_category_string(static_cast<utf8proc_int32_t>(first))].emplace_back(first, c - 1);
      first = c;
    }
    return sets;
  }();
  CharSet set;
  for (const auto& [category, ranges] : by_category) {
    if (!name.empty() && category.starts_with(name)) set.insert(set.end(), ranges.begin(), ranges.end());
  }
  if (set.empty()) refuse(strformat("the property '{}', which is not a general category such as Lu", name));
  return set;
}

// Dialects disagree on what \w and \s hold beyond ASCII. Where the set is `ruled_out`, it is the widest reading, and
// otherwise the narrowest, so that a text matches in all of them.
CharSet shorthand_chars(char letter, bool ruled_out) {
  if (letter == 'd') return {{'0', '9'}};
  CharSet set = letter == 'w' ? CharSet{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}} : CharSet{{9, 13}, {' ', ' '}};
  const CharSet more =
      letter == 'w' ? CharSet{{0xAA, kLastChar}}
                    : CharSet{{0x1C, 0x1F},     {0x85, 0x85},     {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
                              {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
  if (ruled_out) set.insert(set.end(), more.begin(), more.end());
  return set;
}

class Parser {
 public:
  Parser(Terms& terms, std::string_view text) : terms_(terms), text_(text) {}

  Part read() {
    ignores_case_ = take("(?i)");
    Part whole = read_choice(0);
    if (!text_.empty()) refuse("a ) that closes nothing");
    return whole;
  }

 private:
  bool take(std::string_view prefix) {
    if (!text_.starts_with(prefix)) return false;
    text_.remove_prefix(prefix.size());
    return true;
  }

  char32_t take_char() {
    if (text_.empty()) refuse("a backslash at its end, or a [ that is not closed");
    const Utf8Char c = first_char(text_);
    text_.remove_prefix(c.size);
    return c.code_point;
  }

  std::string_view take_until(char end) {
    const size_t size = text_.find(end);
    if (size == kAbsent) refuse(strformat("no {} where one is needed", end));
    const std::string_view taken = text_.substr(0, size);
    text_.remove_prefix(size + 1);
    return taken;
  }

  char32_t take_hex(size_t digits) {
    const bool braced = take("{");
    const std::string_view hex = braced ? take_until('}') : text_.substr(0, digits);
    if (!braced) text_.remove_prefix(hex.size());
    uint32_t value = 0;
    const auto [end, error] = std::from_chars(hex.data(), hex.data() + hex.size(), value, 16);
    if (error != std::errc() || end != hex.data() + (braced ? hex.size() : digits) || value > kLastChar) {
      refuse("an escape that is not a character's number");
    }
    const bool starts_pair = value >= 0xD800 && value < 0xDC00 && take("\\u");
    return starts_pair ? 0x10000 + ((value & 0x3FF) << 10 | (take_hex(4) & 0x3FF)) : value;
  }

  // One character or escape.
  CharSet take_chars(bool ruled_out) {
    char32_t c = take_char();
    if (c != '\\') return {{c, c}};
    c = take_char();
    if (c >= 0x80 || std::isalnum(static_cast<int>(c)) == 0) return {{c, c}};
    const auto letter = static_cast<char>(c);
    const auto lower = static_cast<char>(std::tolower(letter));
    if (std::string_view("dwsp").find(lower) != kAbsent) {
      const bool negated = letter != lower;
      CharSet set = lower != 'p' ? shorthand_chars(lower, ruled_out != negated)
                                 : category_chars(take("{") ? take_until('}') : std::string(1, take_char()));
      return negated ? other_chars(std::move(set)) : set;
    }
    if (letter == 'x' || letter == 'u') {
      c = take_hex(letter == 'x' ? 2 : 4);
    } else if (const size_t control = std::string_view("tnvfr").find(letter); control != kAbsent) {
      c = '\t' + control;
    } else if (letter == '0') {
      c = 0;
    } else {
      refuse(strformat("the escape \\{}", letter));
    }
    return {{c, c}};
  }

  CharSet with_other_case(CharSet set) const {
    for (size_t i = ignores_case_ ? set.size() : 0; i-- > 0;) {
      for (const char32_t a : {U'a', U'A'}) {
        const char32_t first = std::max(set[i].first, a);
        const char32_t last = std::min<char32_t>(set[i].second, a + 25);
        if (first <= last) set.emplace_back(first ^ 0x20, last ^ 0x20);
      }
    }
    return set;
  }

  CharSet read_class() {
    const auto is_single = [](const CharSet& set) { return set.size() == 1 && set[0].first == set[0].second; };
    const bool negated = take("^");
    CharSet set;
    while (!take("]")) {
      CharSet item = take_chars(negated);
      if (is_single(item) && !text_.starts_with("-]") && take("-")) {
        const CharSet last = take_chars(negated);
        if (is_single(last)) {
          if (last[0].first < item[0].first) refuse("a range that runs backward");
          item[0].second = last[0].first;
        } else {
          item.emplace_back('-', '-');
          item.insert(item.end(), last.begin(), last.end());
        }
      }
      set.insert(set.end(), item.begin(), item.end());
    }
    return negated ? other_chars(with_other_case(set)) : with_other_case(set);
  }

  // The least and most counts. A brace that begins no repeat is an ordinary character.
  std::optional<std::pair<int, int>> take_repeat() {
    if (take("*")) return {{0, kUnbounded}};
    if (take("+")) return {{1, kUnbounded}};
    if (take("?")) return {{0, 1}};
    const size_t end = text_.starts_with('{') ? text_.find_first_not_of("0123456789,", 1) : kAbsent;
    if (end == kAbsent || end == 1 || text_[end] != '}') return std::nullopt;
    const std::string_view counts = take_until('}').substr(1);
    const auto count = [](std::string_view digits) {
      int value = 0;
      const auto [last, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
      if (error != std::errc() || last != digits.data() + digits.size()) refuse("a count that is missing or too large");
      return value;
    };
    const size_t comma = counts.find(',');
    const int least = count(counts.substr(0, comma));
    const int most = comma == kAbsent             ? least
                     : comma + 1 == counts.size() ? kUnbounded
                                                  : count(counts.substr(comma + 1));
    if (most < least) refuse("a repeat whose counts run backward");
    return {{least, most}};
  }

  Part read_group(int depth) {
    if (text_.starts_with("?<=") || text_.starts_with("?<!")) refuse("a look-behind");
    const Part::Kind kind = take("?=") ? Part::Kind::kAhead : take("?!") ? Part::Kind::kNotAhead : Part::Kind::kPlain;
    if (take("?<") || take("?P<")) {
      take_until('>');
    } else if (!take("?:") && text_.starts_with('?')) {
      refuse("a flag or a kind of group that is not supported");
    }
    Part inside = read_choice(depth + 1);
    if (!take(")")) refuse("a ( that is not closed");
    return kind == Part::Kind::kPlain ? inside : Part{.kind = kind, .parts = {inside}};
  }

  Part read_atom(int depth) {
    if (take_repeat()) refuse("a repeat of nothing, or of a repeat");
    if (take("^") || take("\\A")) return {Part::Kind::kStart};
    if (take("$") || take("\\Z") || take("\\z")) return {Part::Kind::kEnd};
    if (take("(")) return read_group(depth);
    if (take(".")) return {.term = terms_.chars(other_chars({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}))};
    return {.term = terms_.chars(take("[") ? read_class() : with_other_case(take_chars(false)))};
  }

  Part read_sequence(int depth) {
    Part sequence{Part::Kind::kSequence};
    while (!text_.empty() && text_[0] != '|' && text_[0] != ')') {
      Part& atom = sequence.parts.emplace_back(read_atom(depth));
      const auto counts = take_repeat();
      if (!counts) continue;
      take("?");  // A lazy repeat matches the same texts.
      if (atom.is_plain()) {
        atom.term = terms_.repeat(atom.term, counts->first, counts->second);
      } else if (*counts == std::pair(0, 1)) {
        atom = {.kind = Part::Kind::kChoice, .parts = {atom, {}}};
      } else if (*counts != std::pair(1, 1)) {
        refuse("an anchor or a look-ahead inside a repeat");
      }
    }
    if (!std::ranges::all_of(sequence.parts, &Part::is_plain)) return sequence;
    Term term = Terms::kEmpty;
    for (size_t i = sequence.parts.size(); i-- > 0;) term = terms_.concat(sequence.parts[i].term, term);
    return {.term = term};
  }

  Part read_choice(int depth) {
    if (depth > kMaxGroupDepth) refuse("groups nested too deeply");
    Part choice{.kind = Part::Kind::kChoice, .parts = {read_sequence(depth)}};
    while (take("|")) choice.parts.push_back(read_sequence(depth));
    if (!std::ranges::all_of(choice.parts, &Part::is_plain)) return choice;
    Term term = Terms::kNothing;
    for (const Part& part : choice.parts) term = terms_.either(term, part.term);
    return {.term = term};
  }

  Terms& terms_;
  std::string_view text_;
  bool ignores_case_ = false;  // Of ASCII letters.
};

// The term for `part` followed by `rest`, which runs to the end of the text.
Term followed_by(Terms& terms, const Part& part, Term rest, bool at_start) {
  using enum Part::Kind;
  switch (part.kind) {
    case kPlain: return terms.concat(part.term, rest);
    case kStart: return at_start ? rest : Terms::kNothing;
    case kEnd: return terms.both(rest, Terms::kEmpty);
    case kAhead:
    case kNotAhead: {
      const Term ahead = followed_by(terms, part.parts[0], Terms::kAnything, at_start);
      return terms.both(rest, part.kind == kAhead ? ahead : terms.complement(ahead));
    }
    case kChoice: {
      Term term = Terms::kNothing;
      for (const Part& option : part.parts) term = terms.either(term, followed_by(terms, option, rest, at_start));
      return term;
    }
    case kSequence: break;
  }
  const auto takes_text = [](const Part& item) { return item.kind == kPlain || item.kind == kChoice; };
  const size_t first_text = std::ranges::find_if(part.parts, takes_text) - part.parts.begin();
  for (size_t i = part.parts.size(); i-- > 0;)
    rest = followed_by(terms, part.parts[i], rest, at_start && i <= first_text);
  return rest;
}

}  // namespace

Term read_regex(Terms& terms, std::string_view regex, Anchoring anchoring) {
  if (regex.size() > kMaxRegexBytes) refuse(strformat("more than {} bytes", kMaxRegexBytes));
  const Part whole = Parser(terms, regex).read();
  if (anchoring == Anchoring::kWhole) return followed_by(terms, whole, Terms::kEmpty, /*at_start=*/true);
  const Term later = followed_by(terms, whole, Terms::kAnything, /*at_start=*/false);
  return terms.either(followed_by(terms, whole, Terms::kAnything, /*at_start=*/true),
                      terms.concat(Terms::kAnything, later));
}

}  // namespace stretto::grammar
