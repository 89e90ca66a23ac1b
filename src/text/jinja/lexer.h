#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace stretto::jinja {

enum class LexemeKind {
  kData,  // Text outside tags, after white space control.
  kOutputBegin,
  kOutputEnd,
  kBlockBegin,
  kBlockEnd,
  kName,
  kString,  // With its escapes resolved.
  kInteger,
  kFloat,
  kPunctuation,
  kEnd,
};

struct Lexeme {
  LexemeKind kind;
  int line;
  std::string text;
};

// With Jinja's trim_blocks and lstrip_blocks. The last lexeme is kEnd.
std::vector<Lexeme> lex(std::string_view source);

[[noreturn]] void fail_syntax(int line, std::string_view problem);

}  // namespace stretto::jinja
