// Which tokens may come next in a reply that is held to rules or limits.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/token.h"

namespace stretto {

class Tokenizer;
struct OutputConstraint;
struct ReplySyntax;

// The rules apply from where a thought ends. Within it any token may come, but a reply that has rules cannot stop
// there.
enum class Thought { kNone, kMayOpen, kOpen };

struct ReplyLimits {
  Thought thought = Thought::kNone;
  int min_tokens = 0;  // No stop token comes before so many others, unless the rules leave nothing else.
  std::optional<int> thinking_budget;  // After so many tokens, a thought can only be closed.
};

// A reply's rules and limits, compiled for one vocabulary.
struct Grammar;

// Safe to share between threads. Its tables are built on first use, and compiled rules are cached.
class GrammarCompiler {
 public:
  // `vocab_size` is the model's. The tokenizer must outlive the compiler and every Matcher.
  GrammarCompiler(const Tokenizer& tokenizer, const ReplySyntax& syntax, int vocab_size);
  ~GrammarCompiler();

  // Rejects what cannot be enforced.
  std::shared_ptr<const Grammar> compile(const OutputConstraint& constraint, ReplyLimits limits) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// A place in a reply. A stop token may come only where the reply is complete.
class Matcher {
 public:
  Matcher(std::shared_ptr<const Grammar> grammar, std::span<const Token> stop_tokens);
  ~Matcher();

  // Moves past the token, if it may come next.
  bool accept(Token token);
  void roll_back(size_t tokens);

  // Sets bit t % 32 of word t / 32 for each token t that may come next, and clears the others. Returns their number.
  int fill(std::vector<uint32_t>& mask);
  int vocab_size() const;

  // Tokens for the text that must come next, up to white space, which is set as in `{"a": 1, "b": 2}`.
  std::vector<Token> forced_tokens();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace stretto
