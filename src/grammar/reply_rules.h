// The grammar of a whole reply after its thought: an answer in JSON, tool calls in the model's own syntax, or either.
#pragma once

#include <string>
#include <vector>

#include "base/json_fwd.h"

namespace stretto {

// What a request allows a reply to be. It points into the request.
struct OutputConstraint {
  const Json* schema = nullptr;    // Of an answer, if one is allowed.
  std::vector<const Json*> tools;  // The functions that may be called, each an object whose `name` is a string.
  bool several_calls = false;
};

namespace grammar {

// The forms that text/reply/call_reader.h reads.
enum class CallForm { kHermes, kLlama, kXml, kGemma };

// The markers are spelled in the grammar's alphabet.
struct CallSyntax {
  CallForm form = CallForm::kHermes;
  std::string open;
  std::string close;
  std::string string_quote;
};

// Equal for shapes that have the same rules.
std::string shape_key(const OutputConstraint& shape);

// In EBNF. Rejects a schema that cannot be enforced.
std::string write_reply_rules(const OutputConstraint& shape, const CallSyntax& syntax);

}  // namespace grammar
}  // namespace stretto
