// Turns a reply's tokens into content, reasoning and tool calls. It takes one token at a time, so the result cannot
// depend on how the tokens were grouped.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "base/token.h"
#include "stretto/result.h"
#include "text/reply_syntax.h"
#include "text/tokenizer.h"

namespace stretto {

// The parser appends to it. Text is valid UTF-8, and calls come whole.
struct ReplyDelta {
  std::string content;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
};

struct ReplyOptions {
  bool skip_special_tokens = true;
  std::vector<std::string> stop;  // Searched for in the content alone,
  int min_tokens = 0;             // and only after so many tokens.
  bool parse_reasoning = false;   // Otherwise a thought stays in the content.
  const Json* tools = nullptr;    // OpenAI's array, or null to leave calls in the content. Read only at construction.
  bool several_calls = true;      // Otherwise the first call ends the reply.
  bool continues_answer = false;  // The prompt ends with the beginning of the reply.
  bool held_to_rules = false;     // The answer follows a schema or the like, so a marker inside it is text.
  bool verbatim = false;          // The rules prescribe its blanks too.
};

// White space that only sets off a thought or a call is dropped. A call with a slip that has only one reading is
// mended, and any other malformed or cut-off one comes out as content. With nothing to parse, the content is exactly
// the decoded text up to the first stop string.
class ReplyParser {
 public:
  // The prompt says whether the reply begins inside a thought. Only the tokenizer must outlive the parser.
  ReplyParser(const Tokenizer& tokenizer, const ReplySyntax& syntax, std::span<const Token> prompt,
              const ReplyOptions& options);
  ReplyParser(ReplyParser&&) noexcept;
  ~ReplyParser();

  // Returns the part that the token belongs to. Tokens after a stop string are ignored.
  ReplyPart push(Token token, ReplyDelta& delta);

  // Releases what was held back. Call it once, however the reply ended. It `was_cut` unless the model ended it.
  void finish(ReplyDelta& delta, bool was_cut = false);

  bool stopped() const;  // Whether a stop string matched, or the only call has come.
  const std::string& stop_string() const;
  bool in_reasoning() const;  // Whether a thought is open, even if reasoning is not being parsed.

 private:
  class Machine;
  std::unique_ptr<Machine> machine_;
};

}  // namespace stretto
