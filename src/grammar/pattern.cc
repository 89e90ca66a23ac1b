#include "grammar/pattern.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>

#include "base/error.h"
#include "text/utf8.h"

namespace stretto::grammar {
namespace {

constexpr size_t kMaxPatternBytes = 2048;
constexpr size_t kMaxGroupDepth = 32;
constexpr size_t kMaxPositions = 2048;
constexpr size_t kMaxRegexBytes = 16384;
constexpr size_t kAbsent = std::string_view::npos;

[[noreturn]] void refuse(std::string_view feature) { reject("pattern cannot be enforced: it has {}", feature); }

// The size of the character or escape that `text` begins with.
size_t character_size(std::string_view text, bool in_class) {
  if (text[0] == '\0') refuse("a NUL character");
  const bool escaped = text[0] == '\\';
  if (escaped && text.size() == 1) refuse("a backslash at its end");
  const auto c = static_cast<unsigned char>(text[escaped ? 1 : 0]);
  if (escaped && std::isalnum(c) != 0 && std::string_view("dDwWsSxunrtfv").find(static_cast<char>(c)) == kAbsent) {
    refuse(strformat("the escape {}", text.substr(0, 2)));
  }
  const bool is_control = escaped ? std::string_view("nrtfv").find(static_cast<char>(c)) != kAbsent : c < ' ';
  if (!in_class && (is_control || c == '"' || c == '\\')) refuse("a quote, a backslash or a control character");
  const size_t digits = escaped && c == 'x' ? 2 : escaped && c == 'u' ? 4 : 0;
  const size_t backslash = escaped ? 1 : 0;
  return std::min(text.size(), backslash + first_char(text.substr(backslash)).size + digits);
}

size_t class_size(std::string_view text) {
  size_t size = 1;
  while (size < text.size() && text[size] != ']') size += character_size(text.substr(size), /*in_class=*/true);
  if (size == text.size()) refuse("a [ that is not closed");
  return size + 1;
}

struct Repeat {
  size_t least = 0;
  std::optional<size_t> most;
};

// Consumes the repeat that `text` begins with. A lazy one matches the same strings.
Repeat take_repeat(std::string_view& text) {
  const auto take = [&](char c) { return text.starts_with(c) && (text.remove_prefix(1), true); };
  const auto take_count = [&] {
    size_t count = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
    if (error != std::errc() || count > kMaxPositions) refuse("a repeat whose count is missing or too large");
    text.remove_prefix(end - text.data());
    return count;
  };
  Repeat repeat;
  if (take('{')) {
    repeat.least = take_count();
    if (!take(',')) {
      repeat.most = repeat.least;
    } else if (!text.starts_with('}')) {
      repeat.most = take_count();
    }
    if (!take('}')) refuse("a { that is not closed");
  } else if (take('?')) {
    repeat.most = 1;
  } else if (!take('*') && take('+')) {
    repeat.least = 1;
  }
  take('?');
  return repeat;
}

bool starts_repeat(std::string_view text) { return !text.empty() && std::string_view("?*+{").find(text[0]) != kAbsent; }

// XGrammar's automata for ?, + and {n,} accept too much when they nest: (ab+)? takes "b". Those for * and {m,n} are
// right, so every repeat is written with these two.
Pattern repeated(const Pattern& atom, const Repeat& repeat) {
  const std::string& regex = atom.regex;
  if (repeat.most) return {strformat("{}{{{},{}}}", regex, repeat.least, *repeat.most), atom.positions * *repeat.most};
  const std::string head = repeat.least > 0 ? strformat("{}{{{}}}", regex, repeat.least) : "";
  return {head + regex + '*', atom.positions * (repeat.least + 1)};
}

// Consumes alternatives, up to the end or a closing parenthesis.
Pattern take_alternatives(std::string_view& text, size_t depth) {
  if (depth > kMaxGroupDepth) refuse("groups nested too deeply");
  Pattern whole;
  while (!text.empty() && text[0] != ')') {
    if (starts_repeat(text)) refuse("a repeat of nothing, or of a repeat");
    if (text[0] == '^' || text[0] == '$' || text[0] == '|') {
      const bool at_start = whole.regex.empty() || (whole.regex.ends_with('|') && !whole.regex.ends_with("\\|"));
      const bool at_edge = text[0] == '^' ? at_start : text.size() == 1 || text[1] == '|';
      if (text[0] == '|') {
        whole.regex += '|';
      } else if (depth > 0 || !at_edge) {
        refuse("an anchor inside it");
      }
      text.remove_prefix(1);
      continue;
    }
    Pattern atom;
    if (text[0] == '(') {
      text.remove_prefix(text.starts_with("(?:") ? 3 : 1);
      if (text.starts_with('?')) refuse("a look-around, a flag or a named group");
      const Pattern inside = take_alternatives(text, depth + 1);
      if (text.empty()) refuse("a ( that is not closed");
      text.remove_prefix(1);
      atom = {'(' + inside.regex + ')', std::max<size_t>(inside.positions, 1)};
    } else {
      const size_t size = text[0] == '[' ? class_size(text) : character_size(text, /*in_class=*/false);
      atom = {std::string(text.substr(0, size)), 1};
      text.remove_prefix(size);
    }
    if (starts_repeat(text)) atom = repeated(atom, take_repeat(text));
    whole.regex += atom.regex;
    whole.positions += atom.positions;
    if (whole.positions > kMaxPositions || whole.regex.size() > kMaxRegexBytes) refuse("too many repeats");
  }
  return whole;
}

}  // namespace

Pattern read_pattern(std::string_view pattern) {
  if (pattern.size() > kMaxPatternBytes) refuse(strformat("more than {} bytes", kMaxPatternBytes));
  Pattern whole = take_alternatives(pattern, 0);
  if (!pattern.empty()) refuse("a ) that closes nothing");
  return whole;
}

std::string format_pattern(std::string_view format) {
  const std::string leap_year = R"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)";
  const std::string day = R"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
  std::string date = R"(([1-9]\d{3}-()" + day + ")|(" + leap_year + ")-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
  const std::string clock = R"(T(\d{1,6}H(\d{1,6}M(\d{1,6}S)?)?|\d{1,6}M(\d{1,6}S)?|\d{1,6}S))";
  const std::string label = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*";
  std::string host = "(" + label + R"(\.)+[A-Za-z]{2,12})";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string url_text = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*";

  if (format == "date") return date;
  if (format == "time") return time;
  if (format == "date-time") return date + "T" + time;
  if (format == "duration") return R"(P(\d{1,6}[YMW]|\d{1,6}D()" + clock + ")?|" + clock + ")";
  if (format == "email") return R"([A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@)" + host;
  if (format == "hostname") return host;
  if (format == "uri") return "[a-z][a-z0-9+]*://" + host + R"((:\d{1,4})?([/?])" + url_text + ")?(#" + url_text + ")?";
  if (format == "ipv4") return "(" + octet + R"(\.){3})" + octet;
  if (format == "ipv6") return "([0-9A-Fa-f]{1,4}:){7}[0-9A-Fa-f]{1,4}";
  if (format == "uuid") return "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}";
  reject(
      "format '{}' cannot be enforced; expected date, time, date-time, duration, email, hostname, uri, ipv4, ipv6 or "
      "uuid",
      format.substr(0, 80));
}

}  // namespace stretto::grammar
