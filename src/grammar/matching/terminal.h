// A piece of a grammar that is a regular language with limits on its length: a string's content, a number in a range,
// or free text. It is matched byte by byte. The length is counted beside the automaton, so a limit adds no states.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "grammar/matching/alphabet.h"
#include "grammar/regex/dfa.h"

namespace stretto::grammar {

// How the automaton's characters are written.
enum class Encoding {
  kJson,  // As inside a JSON string.
  kUtf8,
  kBytes,  // Each byte is a character, markers included.
};

struct TerminalForm {
  Encoding encoding = Encoding::kUtf8;
  char closer = 0;  // If not 0, a last byte that follows the characters.
  int least = 0;    // In characters.
  int most = kUnbounded;
};

// A place inside a terminal.
struct Cursor {
  int state = 0;
  int least = 0;  // The limits on what remains.
  int most = 0;
  uint32_t bits = 0;  // Of an unfinished character.
  uint8_t phase = 0;
  uint8_t left = 0;  // The bytes or hex digits that the character still lacks.

  auto operator<=>(const Cursor&) const = default;  // NOLINT(modernize-use-nullptr): the implicit 0 is no pointer.
};

class Terminal {
 public:
  // Terminals whose `language` is equal must have equal automata. Rejects a least length that takes too much work.
  Terminal(std::shared_ptr<const Dfa> dfa, const std::string& language, const TerminalForm& form, MarkerTexts markers);

  Cursor start() const { return {.least = form_.least, .most = form_.most}; }
  bool matches_nothing() const { return !can_finish(0, form_.least, form_.most); }

  // Takes the byte if some match continues with it. If not, the cursor is left in no useful state.
  bool step(Cursor& cursor, uint8_t byte) const;

  bool is_complete(const Cursor& cursor) const;
  bool can_continue(const Cursor& cursor) const;

  // Without a limit that the next `bytes` cannot feel, so that places far from it are equal.
  Cursor without_far_limit(Cursor cursor, int bytes) const;

  // Equal for terminals that treat equal cursors alike.
  const std::string& key() const { return key_; }
  size_t table_size() const { return dfa_->next.size() + shortest_.size(); }

 private:
  void find_shortest();
  bool can_finish(int state, int least, int most) const;
  bool can_take(const Cursor& cursor, char32_t first, char32_t last) const;
  bool take(Cursor& cursor, char32_t c) const;
  bool begin_char(Cursor& cursor, uint8_t byte) const;
  bool continue_utf8(Cursor& cursor) const;
  bool continue_hex(Cursor& cursor) const;

  std::shared_ptr<const Dfa> dfa_;
  TerminalForm form_;
  MarkerTexts markers_;
  std::string key_;
  std::vector<int> shortest_;  // [least + 1, states]: the shortest accepted rest that has at least so many characters.
  int longest_shortest_ = 0;   // The largest of those that exist.
};

}  // namespace stretto::grammar
