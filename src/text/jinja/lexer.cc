#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/error.h"
#include "base/text_file.h"
#include "text/jinja/unicode.h"

namespace stretto::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool is_decimal(char c) { return c >= '0' && c <= '9'; }
bool is_one_of(char c, std::string_view set) { return set.find(c) != kNowhere; }

// Jinja reads every kind of line ending as \n, and drops the last.
std::string normalize_newlines(std::string_view source) {
  std::string text;
  for (size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) text += source[at] == '\r' ? '\n' : source[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Lexeme> run() {
    while (at_ < source_.size()) {
      const size_t tag = find_tag(at_);
      add_data(tag);
      if (tag == source_.size()) break;
      const char type = source_[tag + 1];
      if (const auto raw_end = find_keyword_end(tag, "raw")) {
        skip_raw(*raw_end);
      } else if (type == '#') {
        skip_comment();
      } else {
        add_tag(type == '%');
      }
    }
    add(LexemeKind::kEnd, "end of template");
    return std::move(lexemes_);
  }

 private:
  char peek(size_t at) const { return at < source_.size() ? source_[at] : '\0'; }
  size_t inside_of(size_t tag) const { return tag + (is_one_of(peek(tag + 2), "-+") ? 3 : 2); }

  int line() {
    line_ += std::count(source_.begin() + counted_, source_.begin() + at_, '\n');
    counted_ = at_;
    return line_;
  }

  void add(LexemeKind kind, std::string_view text) { lexemes_.push_back({kind, line(), std::string(text)}); }

  bool take(std::string_view expected) {
    if (!source_.substr(at_).starts_with(expected)) return false;
    at_ += expected.size();
    return true;
  }

  size_t find_tag(size_t from) const {
    size_t tag = source_.find('{', from);
    while (tag != kNowhere && !is_one_of(peek(tag + 1), "{%#")) tag = source_.find('{', tag + 1);
    return std::min(tag, source_.size());
  }

  // Where the closing delimiter starts, if the tag at `tag` holds nothing but `keyword`.
  std::optional<size_t> find_keyword_end(size_t tag, std::string_view keyword) const {
    const size_t word = skip_space(source_, inside_of(tag));
    if (peek(tag + 1) != '%' || !source_.substr(word).starts_with(keyword)) return std::nullopt;
    const size_t end = skip_space(source_, word + keyword.size());
    return source_.substr(end + is_one_of(peek(end), "-+")).starts_with("%}") ? std::optional(end) : std::nullopt;
  }

  // The text up to `tag`, less the white space that the tag removes.
  void add_data(size_t tag) {
    std::string_view data = source_.substr(at_, tag - at_);
    if (peek(tag + 2) == '-') {
      data = data.substr(0, trailing_space(data));
    } else if (is_one_of(peek(tag + 1), "%#") && peek(tag + 2) != '+') {
      const size_t last_line = data.rfind('\n') + 1;
      const bool starts_line = last_line > 0 || at_ == 0 || source_[at_ - 1] == '\n';
      if (starts_line && skip_space(data, last_line) == data.size()) data = data.substr(0, last_line);
    }
    if (!data.empty()) add(LexemeKind::kData, data);
    at_ = tag;
  }

  // Takes a closing delimiter with its sign and the white space that it removes.
  bool take_closing(std::string_view delimiter, bool trims_newline) {
    const char sign = peek(at_);
    const size_t signs = sign == '-' || (sign == '+' && trims_newline) ? 1 : 0;
    if (!source_.substr(at_ + signs).starts_with(delimiter)) return false;
    at_ += signs + delimiter.size();
    if (sign == '-') at_ = skip_space(source_, at_);
    if (signs == 0 && trims_newline) take("\n");
    return true;
  }

  void skip_comment() {
    const size_t inside = inside_of(at_);
    const size_t end = source_.find("#}", inside);
    if (end == kNowhere) fail_syntax(line(), "a comment is not closed");
    at_ = end > inside && is_one_of(source_[end - 1], "-+") ? end - 1 : end;
    take_closing("#}", true);
  }

  void skip_raw(size_t closing) {
    at_ = closing;
    if (!take_closing("%}", false)) fail_syntax(line(), "unexpected '+'");
    for (size_t tag = find_tag(at_); tag < source_.size(); tag = find_tag(tag + 1)) {
      if (const auto end = find_keyword_end(tag, "endraw")) {
        add_data(tag);
        at_ = *end;
        take_closing("%}", true);
        return;
      }
    }
    fail_syntax(line(), "a raw block is not closed");
  }

  void add_tag(bool is_block) {
    const int first_line = line();
    add(is_block ? LexemeKind::kBlockBegin : LexemeKind::kOutputBegin, source_.substr(at_, 2));
    const std::string_view closing = is_block ? "%}" : "}}";
    int open_braces = 0;
    for (at_ = skip_space(source_, inside_of(at_)); at_ < source_.size(); at_ = skip_space(source_, at_)) {
      const int last_line = line();
      if (open_braces <= 0 && take_closing(closing, is_block)) {
        lexemes_.push_back(
            {is_block ? LexemeKind::kBlockEnd : LexemeKind::kOutputEnd, last_line, std::string(closing)});
        return;
      }
      const char first = source_[at_];
      open_braces += (first == '{') - (first == '}');
      if (first == '"' || first == '\'') {
        add_string();
      } else if (is_decimal(first)) {
        add_number();
      } else if (const size_t end = name_end(); end > at_) {
        add(LexemeKind::kName, source_.substr(at_, end - at_));
        at_ = end;
      } else {
        add_punctuation();
      }
    }
    fail_syntax(first_line, "a tag is not closed");
  }

  size_t name_end() const {
    size_t end = at_;
    while (end < source_.size()) {
      const auto [code_point, size] = character_at(source_, end);
      if (code_point != '_' && !is_letter(code_point) && !is_digit(code_point)) break;
      end += size;
    }
    return end;
  }

  void add_punctuation() {
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (take(pair)) return add(LexemeKind::kPunctuation, pair);
    }
    if (!is_one_of(source_[at_], "+-*/%~[](){}<>=.:|,")) {
      fail_syntax(line(), strformat("unexpected character U+{:04X}", uint32_t{character_at(source_, at_).code_point}));
    }
    add(LexemeKind::kPunctuation, source_.substr(at_++, 1));
  }

  size_t digits_end(size_t at) const {
    while (is_decimal(peek(at)) || (peek(at) == '_' && is_decimal(peek(at + 1)))) ++at;
    return at;
  }

  void add_number() {
    const bool has_base = peek(at_) == '0' && is_one_of(peek(at_ + 1), "xXoObB");
    const size_t integer_end = has_base ? name_end() : digits_end(at_);
    size_t end = integer_end;
    if (!has_base && source_[at_ - 1] != '.') {  // `a.0.1` is two subscripts.
      if (peek(end) == '.' && is_decimal(peek(end + 1))) end = digits_end(end + 1);
      const size_t exponent = end + (is_one_of(peek(end + 1), "+-") ? 2 : 1);
      if (is_one_of(peek(end), "eE") && is_decimal(peek(exponent))) end = digits_end(exponent);
    }
    std::string digits(source_.substr(at_, end - at_));
    std::erase(digits, '_');
    add(end == integer_end ? LexemeKind::kInteger : LexemeKind::kFloat, digits);
    at_ = end;
  }

  void add_string() {
    const int first_line = line();
    const std::string_view quote = source_.substr(at_++, 1);
    std::string text;
    while (!take(quote)) {
      if (at_ + 1 >= source_.size()) fail_syntax(first_line, "a string is not closed");
      if (take("\\")) {
        append_escape(text);
      } else {
        text += source_[at_++];
      }
    }
    lexemes_.push_back({LexemeKind::kString, first_line, std::move(text)});
  }

  void append_escape(std::string& text) {
    const char letter = source_[at_];
    if (const size_t simple = std::string_view("abfnrtv\\'\"").find(letter); simple != kNowhere) {
      text += "\a\b\f\n\r\t\v\\'\""[simple];
      ++at_;
    } else if (letter >= '0' && letter <= '7') {
      append_code_point(text, 8, 1, 3);
    } else if (take("x") || take("u") || take("U")) {
      const size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
      append_code_point(text, 16, digits, digits);
    } else if (!take("\n")) {
      text += '\\';
    }
  }

  void append_code_point(std::string& text, int base, size_t min_digits, size_t max_digits) {
    const std::string_view digits = source_.substr(at_, max_digits);
    uint32_t code_point = 0;
    const size_t count =
        std::from_chars(digits.data(), digits.data() + digits.size(), code_point, base).ptr - digits.data();
    if (count < min_digits || code_point > 0x10FFFF || (code_point >= 0xD800 && code_point <= 0xDFFF)) {
      fail_syntax(line(), "an escape in a string is not a character");
    }
    append_utf8(text, code_point);
    at_ += count;
  }

  std::string_view source_;
  size_t at_ = 0;
  size_t counted_ = 0;  // `line_` is the line of this offset.
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) {
  const std::string text = normalize_newlines(source);
  return Lexer(text).run();
}

void fail_syntax(int line, std::string_view problem) {
  fail("the chat template has a syntax error in line {}: {}", line, problem);
}

}  // namespace stretto::jinja
