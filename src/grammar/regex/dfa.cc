#include "grammar/regex/dfa.h"

#include <set>

#include "base/error.h"
#include "text/utf8.h"

namespace stretto::grammar {
namespace {

constexpr size_t kMaxWork = 4'000'000;
constexpr char32_t kFirstSurrogate = 0xD800;
constexpr char32_t kAfterSurrogates = 0xE000;

}  // namespace

CharSet other_chars(CharSet set) {
  std::ranges::sort(set);
  CharSet others;
  char32_t next = 0;
  for (const auto& [first, last] : set) {
    if (first > next) others.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLastChar) others.emplace_back(next, kLastChar);
  return others;
}

void Dfa::add_interval(char32_t first, int char_class) {
  firsts.push_back(first);
  interval_classes.push_back(char_class);
  for (size_t c = first; c < ascii_classes.size(); ++c) ascii_classes[c] = char_class;
  classes = std::max(classes, char_class + 1);
}

bool Dfa::matches(std::string_view utf8) const {
  int state = 0;
  while (!utf8.empty() && state != kDead) {
    const Utf8Char c = first_char(utf8);
    state = after(state, c.code_point);
    utf8.remove_prefix(c.size);
  }
  return state != kDead && accepting[state];
}

Terms::Terms() {
  add(kOr, {}, false);
  add(kRepeat, {kNothing, 0, 0}, true);
  add(kAnd, {}, true);
}

void Terms::spend(size_t steps) {
  if ((work_ += steps) > kMaxWork) reject("it is too complex");
}

Terms::Term Terms::add(Kind kind, std::vector<int> parts, bool nullable) {
  spend(4 + parts.size() / 2);
  const auto [entry, is_new] = terms_.try_emplace({kind, parts}, static_cast<Term>(nodes_.size()));
  if (is_new) nodes_.push_back({kind, std::move(parts), nullable});
  return entry->second;
}

Terms::Term Terms::chars(CharSet set) {
  set = other_chars(other_chars(std::move(set)));  // This sorts and merges the ranges.
  spend(set.size());
  if (set.empty()) return kNothing;
  const int index = sets_.try_emplace(std::move(set), static_cast<int>(sets_.size())).first->second;
  return add(kChars, {index}, false);
}

Terms::Term Terms::text(std::string_view utf8) {
  Term term = kEmpty;
  while (!utf8.empty()) {
    const Utf8Char c = last_char(utf8);
    term = concat(chars({{c.code_point, c.code_point}}), term);
    utf8.remove_suffix(c.size);
  }
  return term;
}

Terms::Term Terms::bytes(std::string_view bytes) {
  Term term = kEmpty;
  for (size_t i = bytes.size(); i-- > 0;) {
    const auto byte = static_cast<unsigned char>(bytes[i]);
    term = concat(chars({{byte, byte}}), term);
  }
  return term;
}

// Concatenations nest to the right, so that equal tails are one term.
Terms::Term Terms::concat(Term first, Term second) {
  if (first == kNothing || second == kNothing) return kNothing;
  if (second == kEmpty) return first;
  std::vector<Term> heads;
  for (; nodes_[first].kind == kConcat; first = nodes_[first].parts[1]) heads.push_back(nodes_[first].parts[0]);
  if (first != kEmpty) heads.push_back(first);
  for (size_t i = heads.size(); i-- > 0;) {
    const Term head = heads[i];
    if (second == kAnything && nodes_[head].nullable) continue;
    second = add(kConcat, {head, second}, nodes_[head].nullable && nodes_[second].nullable);
  }
  return second;
}

Terms::Term Terms::repeat(Term term, int least, int most) {
  if (most == 0 || term == kEmpty) return kEmpty;
  if (term == kNothing) return least == 0 ? kEmpty : kNothing;
  if (least == 1 && most == 1) return term;
  if (nodes_[term].nullable) least = 0;
  return add(kRepeat, {term, least, most}, least == 0);
}

Terms::Term Terms::complement(Term term) {
  if (term == kNothing || term == kAnything) return term == kNothing ? kAnything : kNothing;
  return nodes_[term].kind == kNot ? nodes_[term].parts[0] : add(kNot, {term}, !nodes_[term].nullable);
}

// Flattening and sorting the parts is what keeps the number of derivatives finite.
Terms::Term Terms::combine(Kind kind, const std::vector<Term>& terms) {
  const Term absorbing = kind == kOr ? kAnything : kNothing;
  std::vector<Term> parts;
  for (const Term term : terms) {
    if (term == absorbing) return absorbing;
    if (nodes_[term].kind == kind) {
      parts.insert(parts.end(), nodes_[term].parts.begin(), nodes_[term].parts.end());
    } else {
      parts.push_back(term);
    }
  }
  std::ranges::sort(parts);
  parts.erase(std::unique(parts.begin(), parts.end()), parts.end());
  if (parts.size() <= 1) return parts.empty() ? complement(absorbing) : parts[0];
  const auto is_nullable = [this](Term part) { return nodes_[part].nullable; };
  const bool nullable = kind == kOr ? std::ranges::any_of(parts, is_nullable) : std::ranges::all_of(parts, is_nullable);
  return add(kind, std::move(parts), nullable);
}

Terms::Term Terms::derive(Term term, int char_class) {
  if (term <= kAnything) return term == kAnything ? kAnything : kNothing;
  if (nodes_[term].kind == kChars) return class_sets_[char_class][nodes_[term].parts[0]] ? kEmpty : kNothing;
  spend(1);
  const uint64_t key = static_cast<uint64_t>(term) << 32 | char_class;
  if (const auto known = derivatives_.find(key); known != derivatives_.end()) return known->second;

  const Kind kind = nodes_[term].kind;
  std::vector<int> parts = nodes_[term].parts;  // A copy, since deriving adds nodes.
  Term derived = kNothing;
  if (kind == kConcat) {
    derived = concat(derive(parts[0], char_class), parts[1]);
    if (nodes_[parts[0]].nullable) derived = either(derived, derive(parts[1], char_class));
  } else if (kind == kRepeat) {
    if (const Term head = derive(parts[0], char_class); head != kNothing) {
      derived = concat(head, repeat(parts[0], std::max(parts[1] - 1, 0), parts[2] - (parts[2] != kUnbounded)));
    }
  } else if (kind == kNot) {
    derived = complement(derive(parts[0], char_class));
  } else {
    for (Term& part : parts) part = derive(part, char_class);
    derived = combine(kind, parts);
  }
  return derivatives_[key] = derived;
}

// Class 0 is the surrogates.
void Terms::find_classes(Dfa& dfa) {
  std::set<char32_t> firsts = {0, kFirstSurrogate, kAfterSurrogates};
  for (const auto& [set, index] : sets_) {
    for (const auto& [first, last] : set) firsts.insert({first, static_cast<char32_t>(last + 1)});
  }
  firsts.erase(kLastChar + 1);
  spend(firsts.size() * sets_.size() / 4);
  class_sets_.emplace_back();
  std::map<std::vector<bool>, int> classes;
  for (const char32_t first : firsts) {
    if (first >= kFirstSurrogate && first < kAfterSurrogates) {
      dfa.add_interval(first, 0);
      continue;
    }
    std::vector<bool> holders(sets_.size());
    for (const auto& [set, index] : sets_) {
      const auto range = std::ranges::lower_bound(set, first, {}, &CharSet::value_type::second);
      holders[index] = range != set.end() && range->first <= first;
    }
    const auto [entry, is_new] = classes.try_emplace(holders, static_cast<int>(class_sets_.size()));
    if (is_new) class_sets_.push_back(holders);
    dfa.add_interval(first, entry->second);
  }
}

Dfa Terms::to_dfa(Term term) {
  Dfa dfa;
  find_classes(dfa);
  std::vector<Term> states = {term};
  std::unordered_map<Term, int> numbers = {{term, 0}};
  for (size_t state = 0; state < states.size(); ++state) {
    dfa.accepting.push_back(nodes_[states[state]].nullable);
    for (int char_class = 0; char_class < dfa.classes; ++char_class) {
      const Term derived = char_class == 0 ? kNothing : derive(states[state], char_class);
      if (derived != kNothing && numbers.try_emplace(derived, static_cast<int>(states.size())).second) {
        states.push_back(derived);
      }
      dfa.next.push_back(derived == kNothing ? Dfa::kDead : numbers[derived]);
    }
  }
  return dfa;
}

}  // namespace stretto::grammar
