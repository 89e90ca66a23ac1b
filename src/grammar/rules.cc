#include "grammar/rules.h"

#include <utility>

#include "base/error.h"

namespace stretto::grammar {
namespace {

constexpr size_t kMaxParts = 200'000;

// What counts as one part: bytes of a rule, steps in building an automaton, and entries of a terminal's tables.
constexpr size_t kBytesPerPart = 4;
constexpr size_t kStepsPerPart = 32;
constexpr size_t kEntriesPerPart = 128;

// XGrammar's time grows faster than the length of a rule, and faster still with that of a literal.
constexpr size_t kMaxRuleBytes = size_t{128} << 10;
constexpr size_t kMaxLiteralBytes = 4096;

}  // namespace

std::string literal(std::string_view text) {
  if (text.size() > kMaxLiteralBytes) {
    reject("a key, enum, const or choice has a string of more than {} bytes", kMaxLiteralBytes);
  }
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
  if (joined.size() > kMaxRuleBytes) reject("an enum, a const, a choice or a list of tools is too large");
  return joined + ')';
}

std::string Rules::new_name() { return strformat("r{}", named_++); }

// It never rejects, so a rule that others refer to can always be completed. The next `spend_parts` does.
void Rules::define(std::string_view head, std::string_view body) {
  parts_ += 1 + body.size() / kBytesPerPart;
  text_ += strformat("{} ::= {}\n", head, body);
}

std::string Rules::add(const std::string& body) {
  const auto [entry, is_new] = names_.try_emplace(body);
  if (is_new) define(entry->second = new_name(), body);
  return entry->second;
}

Language Rules::language(const std::string& key, const std::function<Terms::Term(Terms&)>& make) {
  std::shared_ptr<const Dfa>& dfa = automata_[key];
  if (dfa) return {key, dfa};
  Terms terms;
  try {
    dfa = std::make_shared<Dfa>(terms.to_dfa(make(terms)));
  } catch (const Error&) {
    parts_ += terms.work() / kStepsPerPart;  // A caller that goes on must not get the same work for nothing again.
    throw;
  }
  parts_ += terms.work() / kStepsPerPart;
  return {key, dfa};
}

std::optional<std::string> Rules::terminal(const Language& language, const TerminalForm& form) {
  const std::string key = strformat("{} {} {} {} {}", static_cast<int>(form.encoding), int{form.closer}, form.least,
                                    form.most, language.key);
  if (const auto known = terminal_names_.find(key); known != terminal_names_.end()) return known->second;
  Terminal terminal(language.dfa, language.key, form, markers_);
  parts_ += terminal.table_size() / kEntriesPerPart;
  if (terminal.matches_nothing()) return terminal_names_[key] = std::nullopt;
  terminals_.push_back(std::move(terminal));
  return terminal_names_[key] = add(strformat("Token({})", terminals_.size() - 1));
}

void Rules::spend_parts(size_t count) {
  if ((parts_ += count) > kMaxParts) reject("the schema is too large: it has more than {} parts", kMaxParts);
}

Graph Rules::finish(std::string_view root_body) && {
  define("root", root_body);
  return build_graph(text_, std::move(terminals_));
}

}  // namespace stretto::grammar
