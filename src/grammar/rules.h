// A grammar being written, in EBNF. Functions here and in the files that use it pass expressions around as strings.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/matching/graph.h"

namespace stretto::grammar {

// The expression that matches exactly this UTF-8 text.
std::string literal(std::string_view text);

// The expression that matches any one of some expressions.
std::string choice(std::span<const std::string> expressions);

// An automaton, and a name that only equal automata have.
struct Language {
  std::string key;
  std::shared_ptr<const Dfa> dfa;
};

class Rules {
 public:
  explicit Rules(MarkerTexts markers) : markers_(std::move(markers)) {}

  // A name that no other rule has.
  std::string new_name();
  void define(std::string_view head, std::string_view body);

  // Returns the name of a rule with this body.
  std::string add(const std::string& body);

  // `make` is called only for a new key.
  Language language(const std::string& key, const std::function<Terms::Term(Terms&)>& make);

  // An expression for the texts of `language` in this form, or nothing if there are none.
  std::optional<std::string> terminal(const Language& language, const TerminalForm& form);

  // Bounds the work of compiling, and rejects once that is used up. A part is any small piece of a schema.
  void spend_parts(size_t count);

  Graph finish(std::string_view root_body) &&;

 private:
  MarkerTexts markers_;
  std::string text_;
  std::map<std::string, std::string> names_;  // By body.
  std::map<std::string, std::shared_ptr<const Dfa>> automata_;
  std::map<std::string, std::optional<std::string>> terminal_names_;
  std::vector<Terminal> terminals_;
  int named_ = 0;
  size_t parts_ = 0;
};

}  // namespace stretto::grammar
