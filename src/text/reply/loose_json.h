// JSON as models write it. Each slip that has only one reading is mended: a raw line break or an unknown escape in a
// string, single quotes, bare keys, a comma too many, and Python's True, False and None.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace stretto::reply {

// Stands for Gemma's quote marker, between two of which a string has no escapes. UTF-8 never holds this byte.
inline constexpr char kQuoteMark = '\xFF';

// An object's keys, each with its value as compact JSON. Numbers keep their digits.
using Members = std::vector<std::pair<std::string, std::string>>;

std::string json_string(std::string_view text);

// Nothing if a key has two different values.
std::optional<std::string> json_object(const Members& members);

// The unread part of a call. Functions consume from its front, and skip blanks first.
class LooseJson {
 public:
  explicit LooseJson(std::string_view text) : rest(text) {}

  // Consumes `prefix` if it is next and not empty.
  bool accept(std::string_view prefix);
  bool at_end();

  // Consumes up to and including `end`, and returns what came before it.
  std::optional<std::string_view> take_until(std::string_view end);

  std::optional<std::string> value(int depth = 0);

  // Those of an object whose brace has been consumed. If `may_be_open`, the end of the text also closes it.
  std::optional<Members> members(bool may_be_open, int depth = 0);

  std::string_view rest;
  bool ended_in_string = false;  // Whether that was why reading failed.

 private:
  bool at_string();
  std::optional<std::string> string();
  std::optional<std::string> array(int depth);
};

}  // namespace stretto::reply
