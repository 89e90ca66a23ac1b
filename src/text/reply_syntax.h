// How a model family marks up its replies.
#pragma once

#include <string>
#include <string_view>

namespace stretto {

class Tokenizer;

enum class CallForm {
  kUnreadable,   // The template has a form of its own that is none of these.
  kHermes,       // <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
  kGeneral,      // The same, or with a list of such objects. It is taught to a model whose template knows no tools.
  kLlama,        // {"name": "f", "parameters": {"x": 1}}, perhaps after <|python_tag|>
  kXml,          // <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
  kGemma,        // <|tool_call>call:f{x:1}<tool_call|>
  kMistral,      // [TOOL_CALLS]f[ARGS]{"x": 1}
  kMistralList,  // [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
};

// A marker that the family lacks is empty.
struct ReplySyntax {
  // From the markers that the template mentions or, failing that, the tokenizer has.
  static ReplySyntax detect(const Tokenizer& tokenizer, std::string_view chat_template_source);

  bool has_reasoning() const { return !thought_open.empty(); }
  bool has_tool_calls() const { return form != CallForm::kUnreadable; }

  std::string thought_open;
  std::string thought_label;  // A word after the opening marker that is no part of the thought.
  std::string thought_close;

  CallForm form = CallForm::kUnreadable;
  std::string call_open;
  std::string call_close;        // If empty, a call runs to the next one or to the end of the reply.
  std::string string_quote;      // Around strings inside a call.
  std::string arguments_open;    // Between a call's name and its arguments,
  std::string id_open;           // and before an id that may stand between those.
  bool bare_json_calls = false;  // A reply that begins with JSON may be a call.
};

}  // namespace stretto
