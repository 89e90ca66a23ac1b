// The slow part of taking a request: rendering, tokenizing, decoding images and compiling a schema.
#pragma once

#include "engine/request/prompt_builder.h"
#include "engine/request/request.h"
#include "engine/text_files.h"
#include "grammar/grammar.h"

namespace stretto {

// It serves all the choices of a call.
struct PreparedRequest {
  Request request;  // Its `settings.max_tokens` is cut to the context.
  Prompt prompt;
  ReplyOptions reply;
  int stable_length = 0;  // As in Job.
};

// Safe to share between threads.
class Preparer {
 public:
  // Finding the stable length costs a second rendering, and only a cache that cannot be cut anywhere needs it.
  Preparer(const TextFiles& text, const Target& target, int max_context, bool finds_stable_length);

  PreparedRequest prepare(Request request, const SlowStep& slow_step) const;
  std::vector<Token> tokenize(const Request& request, const SlowStep& slow_step) const;

 private:
  void check_fit(const Prompt& prompt, const Request& request) const;

  const TextFiles& text_;
  int vocab_size_;
  int max_context_;
  bool finds_stable_length_;
  PromptBuilder prompts_;
  PromptBuilder unbounded_prompts_;  // For counting the tokens of a text, which need not fit the context.
  GrammarCompiler grammars_;
};

}  // namespace stretto
