#include "grammar/rules.h"

#include <cctype>

#include "base/error.h"

namespace stretto::grammar {
namespace {

constexpr size_t kMaxParts = 50'000;
constexpr size_t kMaxTextPositions = 1024;
constexpr size_t kBytesPerPart = 16;  // Of a rule's body.

// XGrammar's time grows faster than the length of a rule, and faster still with that of a literal.
constexpr size_t kMaxRuleBytes = size_t{128} << 10;
constexpr size_t kMaxLiteralBytes = 4096;

bool is_name_char(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

// The size of the literal, character class, name or single character that printed EBNF begins with.
size_t lexeme_size(std::string_view text) {
  size_t size = 1;
  if (text[0] == '"' || text[0] == '[') {
    const char close = text[0] == '"' ? '"' : ']';
    while (text.at(size) != close) size += text[size] == '\\' ? 2 : 1;
    return size + 1;
  }
  while (is_name_char(text[0]) && size < text.size() && is_name_char(text[size])) ++size;
  return size;
}

}  // namespace

std::string literal(std::string_view text) {
  if (text.size() > kMaxLiteralBytes)
    reject("a key, enum or const has a string of more than {} bytes", kMaxLiteralBytes);
  std::string quoted = "\"";
  for (const char c : text) {
    const bool plain = static_cast<unsigned char>(c) >= ' ' && c != '"' && c != '\\';
    quoted += plain ? std::string(1, c) : strformat("\\u{:04x}", static_cast<int>(c));
  }
  return quoted + '"';
}

std::string choice(std::span<const std::string> expressions) {
  std::string joined;
  for (const std::string& expression : expressions) joined += (joined.empty() ? "(" : " | ") + expression;
  return joined + ')';
}

std::string hole_name(size_t index) { return strformat("@{}", index); }

std::string Rules::new_name() { return strformat("r{}", named_++); }

void Rules::define(std::string_view head, std::string_view body) {
  if (body.size() > kMaxRuleBytes) reject("an enum, a const or a list of tools is too large");
  spend_parts(1 + body.size() / kBytesPerPart);
  text_ += strformat("{} ::= {}\n", head, body);
}

std::string Rules::add(const std::string& body) {
  const auto [entry, is_new] = names_.try_emplace(body);
  if (is_new) define(entry->second = new_name(), body);
  return entry->second;
}

std::string Rules::adopt(std::string_view printed, std::string_view space, std::span<const std::string> holes) {
  constexpr std::string_view kHole = R"("\"@)";
  constexpr std::string_view kSpace = R"([ \n\r\t]*)";
  const std::string prefix = new_name() + '_';
  while (!printed.empty()) {
    const std::string_view lexeme = printed.starts_with(kSpace) ? kSpace : printed.substr(0, lexeme_size(printed));
    printed.remove_prefix(lexeme.size());
    if (lexeme == kSpace) {
      text_ += space;
    } else if (lexeme.starts_with(kHole)) {
      text_ += holes[std::stoul(std::string(lexeme.substr(kHole.size())))];
    } else {
      if (std::isalpha(static_cast<unsigned char>(lexeme[0])) != 0) text_ += prefix;
      text_ += lexeme;
    }
  }
  text_ += '\n';
  return prefix + "root";
}

void Rules::spend_parts(size_t count) {
  if ((parts_ += count) > kMaxParts) reject("the schema is too large: it has more than {} parts", kMaxParts);
}

void Rules::spend_text_positions(size_t count, std::string_view keyword) {
  if ((text_positions_ += count) <= kMaxTextPositions) return;
  reject("{} cannot be enforced: the schema's patterns and string lengths count more than {} characters in all",
         keyword, kMaxTextPositions);
}

}  // namespace stretto::grammar
