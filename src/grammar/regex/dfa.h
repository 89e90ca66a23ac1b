// Regular languages over code points, and the deterministic automata that recognize them.
#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <cstdint>
#include <map>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace stretto::grammar {

inline constexpr char32_t kLastChar = 0x10FFFF;
inline constexpr int kUnbounded = INT_MAX;

using CharSet = std::vector<std::pair<char32_t, char32_t>>;  // Inclusive ranges, in any order.

CharSet other_chars(CharSet set);

// It starts in state 0. Characters that no state tells apart share a class.
struct Dfa {
  static constexpr int kDead = -1;

  // Says that the characters from `first` on, up to the next call's, are of this class. Calls ascend from 0.
  void add_interval(char32_t first, int char_class);

  int states() const { return static_cast<int>(accepting.size()); }
  size_t interval_of(char32_t c) const { return std::ranges::upper_bound(firsts, c) - firsts.begin() - 1; }
  int by_class(int state, int char_class) const { return next[state * classes + char_class]; }
  int after(int state, char32_t c) const {
    return by_class(state, c < ascii_classes.size() ? ascii_classes[c] : interval_classes[interval_of(c)]);
  }
  bool matches(std::string_view utf8) const;

  int classes = 0;
  std::vector<int> next;  // [states, classes]
  std::vector<bool> accepting;
  std::vector<char32_t> firsts;  // Of each interval.
  std::vector<int> interval_classes;
  std::array<int, 128> ascii_classes{};
};

// Regular expressions with intersection and complement. Equal terms are stored once, so a term is an index. They become
// automata by Brzozowski's derivatives: a state is the term for what may still follow.
class Terms {
 public:
  using Term = int;
  static constexpr Term kNothing = 0;   // Matches no text.
  static constexpr Term kEmpty = 1;     // Matches the empty text.
  static constexpr Term kAnything = 2;  // Matches every text.

  Terms();

  Term chars(CharSet set);
  Term text(std::string_view utf8);
  Term bytes(std::string_view bytes);  // Each byte stands for the character of that number.
  Term concat(Term first, Term second);
  Term repeat(Term term, int least, int most);
  Term either(Term a, Term b) { return combine(kOr, {a, b}); }
  Term both(Term a, Term b) { return combine(kAnd, {a, b}); }
  Term complement(Term term);
  Term containing(Term term) { return concat(kAnything, concat(term, kAnything)); }

  // Rejects a term whose automaton is too large. No surrogate is ever matched. Call it once, as the last call.
  Dfa to_dfa(Term term);

  size_t work() const { return work_; }  // In steps of about 100 ns.

 private:
  enum Kind : int { kChars, kConcat, kRepeat, kOr, kAnd, kNot };
  struct Node {
    Kind kind;
    std::vector<int> parts;  // Terms; for kChars, an index into `sets_`; for kRepeat, a term and the two counts.
    bool nullable;
  };

  Term add(Kind kind, std::vector<int> parts, bool nullable);
  Term combine(Kind kind, const std::vector<Term>& terms);
  Term derive(Term term, int char_class);
  void find_classes(Dfa& dfa);
  void spend(size_t steps);

  std::vector<Node> nodes_;
  std::map<std::pair<Kind, std::vector<int>>, Term> terms_;
  std::map<CharSet, int> sets_;
  std::vector<std::vector<bool>> class_sets_;  // For each class, the sets that hold it.
  std::unordered_map<uint64_t, Term> derivatives_;
  size_t work_ = 0;
};

}  // namespace stretto::grammar
