#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "stretto/result.h"
#include "text/reply/loose_json.h"
#include "text/reply_syntax.h"

namespace stretto::reply {

// How the text of a call came to its end. The surer it is that the model had finished, the more may be missing.
enum class CallEnd {
  kCut,     // By the limit on tokens, so nothing may be missing but the closing marker.
  kMarker,  // The outermost brace or </function> may be missing too.
  kReply,   // So may </parameter>, since no later text can show that a value went on.
};

// Reads the text between a tool call's markers. The text itself shows which CallForm it has.
class CallReader {
 public:
  struct Reading {
    std::vector<ToolCall> calls;   // None if any of the text is malformed.
    bool ended_in_string = false;  // If so, a marker that follows is part of that string.
  };

  // `tools` is OpenAI's array.
  CallReader(const Json& tools, ReplySyntax syntax);

  Reading read(std::string_view body, CallEnd end) const;

  // Whether a call could begin with this text, after a marker or without one.
  bool may_begin(std::string_view body, bool has_marker) const;

  bool has_tool(std::string_view name) const { return parameters_.contains(name); }

 private:
  std::optional<std::vector<ToolCall>> read_all(LooseJson& text, CallEnd end) const;

  // Each consumes from the front of `text`.
  std::optional<ToolCall> read_one(LooseJson& text, CallEnd end) const;
  std::optional<ToolCall> read_xml(LooseJson& text, CallEnd end) const;
  size_t unclosed_value_size(std::string_view text, const Json& parameters) const;

  std::map<std::string, std::shared_ptr<const Json>, std::less<>> parameters_;  // By tool.
  ReplySyntax syntax_;
};

}  // namespace stretto::reply
