// The algorithms behind Python's string methods. Each keeps the marks of the bytes that it keeps or transforms.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "text/jinja/value.h"

namespace stretto::jinja {

enum class Side { kLeft, kRight, kBoth };

enum class Casing {
  kLower,
  kUpper,
  kSentence,     // str.capitalize
  kPythonTitle,  // str.title: a word starts after anything that has no case.
  kJinjaTitle,   // The title filter: a word starts after a blank, a hyphen or an opening bracket.
};

// Without `characters` or `separator`, white space. A negative `limit` is none.
Text strip(Arena& arena, const Text& text, Side side, const std::optional<Text>& characters);
List split(Arena& arena, const Text& text, Side from, const std::optional<Text>& separator, int64_t limit);
Text replace(Arena& arena, const Text& text, const Text& old, const Text& replacement, int64_t limit);

List split_lines(Arena& arena, const Text& text, bool keep_ends);
Text change_case(Arena& arena, const Text& text, Casing casing);
Text join_texts(Arena& arena, const List& texts, const Text& separator);
Text repeat(Arena& arena, const Text& text, int64_t times);
Text escape_html(Arena& arena, const Text& text);

// Whether there is a letter of that case and none of the other.
bool is_all_in_case(Arena& arena, const Text& text, Casing casing);

}  // namespace stretto::jinja
