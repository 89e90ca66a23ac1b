// Which tokens may come next in a reply that must have a certain shape. XGrammar does the matching.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "grammar/reply_rules.h"

namespace stretto {

class Tokenizer;
struct ReplySyntax;

// A thought is free, except that the reply cannot stop inside it. The shape applies from where it ends.
enum class Thought { kNone, kMayOpen, kOpen };

// A shape, compiled for one vocabulary.
struct Grammar;

// Safe to share between threads. Its tables are built on first use, and compiled grammars are cached.
class GrammarCompiler {
 public:
  // `vocab_size` is the model's. The tokenizer must outlive the compiler and every Matcher.
  GrammarCompiler(const Tokenizer& tokenizer, const ReplySyntax& syntax, std::string_view chat_template_source,
                  int vocab_size);
  ~GrammarCompiler();

  // Rejects a schema that cannot be enforced.
  std::shared_ptr<const Grammar> compile(const OutputConstraint& shape, Thought thought) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// A place in a reply. A stop token may come only where the reply is complete, and only stop tokens after it.
class Matcher {
 public:
  Matcher(std::shared_ptr<const Grammar> grammar, std::span<const Token> stop_tokens);
  ~Matcher();

  // Moves past the token, if it may come next.
  bool accept(Token token);
  void roll_back(size_t tokens);

  // Sets bit t % 32 of word t / 32 for each token t that may come next, and clears the others.
  void fill(std::vector<uint32_t>& mask);

  // Tokens for the text that must come next, up to white space, which is set as in `{"a": 1, "b": 2}`.
  std::vector<Token> forced_tokens();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stretto
