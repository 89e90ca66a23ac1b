// The grammar of a whole reply after its thought: an answer, tool calls in the model's own syntax, or both.
#pragma once

#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "grammar/matching/graph.h"
#include "text/reply_syntax.h"

namespace stretto {

// What a request allows a reply to be. It points into the request.
struct OutputConstraint {
  enum class Answer {
    kAnything,  // No rule applies, to calls either.
    kFreeText,  // Any text, in which only the calls are held.
    kNone,      // There must be a call.
    kSchema,    // This and the next two are instead of calls.
    kRegex,
    kChoice,
    kGrammar,  // Of the whole reply.
  };

  bool is_free() const { return answer == Answer::kAnything || answer == Answer::kFreeText; }
  bool is_verbatim() const { return answer >= Answer::kRegex; }  // Whether even its white space is prescribed.

  Answer answer = Answer::kAnything;
  const Json* definition = nullptr;  // The schema, regular expression, list of choices or GBNF.
  std::string field;                 // The request's field that holds it.

  std::vector<const Json*> tools;       // The functions that may be called, each an object whose `name` is a string.
  std::vector<std::string> tool_names;  // Of all that the model has been shown.
  bool several_calls = true;
};

namespace grammar {

// Equal for constraints that have the same rules.
std::string constraint_key(const OutputConstraint& constraint);

// The markers of `syntax` are spelled in the grammar's alphabet. Rejects what cannot be enforced.
Graph write_reply_rules(const OutputConstraint& constraint, const ReplySyntax& syntax, const MarkerTexts& markers);

}  // namespace grammar
}  // namespace stretto
