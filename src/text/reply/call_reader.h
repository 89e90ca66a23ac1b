#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "text/reply_parser.h"

namespace stretto::reply {

// Reads the text between a tool call's markers. The text itself shows which of these forms it has:
//
//   {"name": "f", "arguments": {"x": 1}}                    Hermes; Llama 3 says "parameters"
//   <function=f><parameter=x>1</parameter></function>       Qwen3.5, Nemotron
//   call:f{x:1}                                             Gemma 4
class CallReader {
 public:
  // `tools` is OpenAI's array. `string_quote` is what the last form puts around strings.
  CallReader(const Json& tools, std::string string_quote);

  // The one or more calls in `body`, or none if any of it is malformed.
  std::vector<ToolCall> read(std::string_view body) const;

  bool has_tool(std::string_view name) const { return tools_.contains(name); }

 private:
  template <class Value>
  using ByName = std::map<std::string, Value, std::less<>>;

  // Each consumes one call from the front of `text`.
  std::optional<ToolCall> read_xml(std::string_view& text) const;
  std::optional<ToolCall> read_gemma(std::string_view& text) const;

  unsigned types_of(std::string_view tool, std::string_view parameter) const;

  ByName<ByName<unsigned>> tools_;  // For each parameter, a bit for each JSON type that its schema allows.
  std::string string_quote_;
};

}  // namespace stretto::reply
