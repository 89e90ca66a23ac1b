// Turns a reply's tokens into content, reasoning and tool calls. It takes one token at a time, so the result cannot
// depend on how the tokens were grouped.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "base/token.h"
#include "stretto/result.h"
#include "text/tokenizer.h"

namespace stretto {

// The parser appends to it. Text is valid UTF-8, and calls come whole.
struct ReplyDelta {
  std::string content;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
};

// How a model family marks up its replies. A marker that the family lacks is empty.
struct ReplySyntax {
  // From the markers that the template mentions or, failing that, the tokenizer has.
  static ReplySyntax detect(const Tokenizer& tokenizer, std::string_view chat_template_source);

  bool has_reasoning() const { return !thought_open.empty(); }
  bool has_tool_calls() const { return !call_open.empty(); }

  std::string thought_open;
  std::string thought_label;  // A word after the opening marker that is no part of the thought.
  std::string thought_close;
  std::string call_open;
  std::string call_close;        // If empty, a call runs to the end of the reply.
  std::string string_quote;      // Around strings inside a call.
  bool bare_json_calls = false;  // A reply that begins with a JSON object may be a call.
};

struct ReplyOptions {
  bool skip_special_tokens = true;
  std::vector<std::string> stop;  // Searched for in the decoded reply as a whole, thoughts and calls included.
  bool parse_reasoning = false;   // Otherwise a thought stays in the content.
  const Json* tools = nullptr;    // OpenAI's array, or null to leave calls in the content. Not kept.
};

// White space that only sets off a thought or a call is dropped. A malformed or cut-off call comes out as content.
// With nothing to parse, the content is exactly the decoded text up to the first stop string.
class ReplyParser {
 public:
  // The prompt says whether the reply begins inside a thought. Only the tokenizer must outlive the parser.
  ReplyParser(const Tokenizer& tokenizer, const ReplySyntax& syntax, std::span<const Token> prompt,
              const ReplyOptions& options);
  ReplyParser(ReplyParser&&) noexcept;
  ~ReplyParser();

  // Returns the part that the token belongs to. Tokens after a stop string are ignored.
  ReplyPart push(Token token, ReplyDelta& delta);

  // Releases what was held back. Call it once, however the reply ended.
  void finish(ReplyDelta& delta);

  bool stopped() const;  // Whether a stop string matched.
  const std::string& stop_string() const;
  bool in_reasoning() const;  // Whether a thought is open, even if reasoning is not being parsed.

 private:
  class Machine;
  std::unique_ptr<Machine> machine_;
};

}  // namespace stretto
