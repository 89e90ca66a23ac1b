// Gives the Python tests access to the tokenizer and the reply parser: a JSON request per line to a result per line.
//
//   text_driver TOKENIZER_JSON < requests

#include <iostream>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/reply_parser.h"
#include "text/tokenizer.h"

namespace stretto {
namespace {

Json parse_reply(const Tokenizer& tokenizer, const Json& request) {
  const auto text = [&](const char* key) { return request.at(key).get<std::string>(); };
  ReplyParser parser(tokenizer, ReplySyntax::detect(tokenizer, text("template")),
                     tokenizer.encode(text("prompt"), false), {.parse_reasoning = true, .tools = &request.at("tools")});
  ReplyDelta reply;
  for (const Token token : tokenizer.encode(text("reply"), false)) parser.push(token, reply);
  parser.finish(reply);
  Json calls = Json::array();
  for (const ToolCall& call : reply.tool_calls) {
    calls.push_back({{"name", call.name}, {"arguments", parse_json(call.arguments, "a call")}});
  }
  return {{"content", reply.content}, {"reasoning", reply.reasoning}, {"calls", calls}};
}

Json answer(const Tokenizer& tokenizer, const Json& request) {
  if (request.contains("reply")) return parse_reply(tokenizer, request);
  if (request.contains("decode")) {
    return tokenizer.decode(request.at("decode").get<std::vector<Token>>(), request.at("skip_special_tokens"));
  }
  MarkedText text{request.at("encode")};
  if (!request.contains("untrusted")) return tokenizer.encode(text.text, request.at("add_special_tokens"));
  for (const Json& range : request.at("untrusted")) text.untrusted.push_back({range.at(0), range.at(1)});
  return tokenizer.encode(text);
}

}  // namespace
}  // namespace stretto

int main(int argc, char** argv) {
  using namespace stretto;
  if (argc != 2) return 2;
  std::ios::sync_with_stdio(false);
  try {
    const Tokenizer tokenizer = Tokenizer::load(argv[1]);
    for (std::string line; std::getline(std::cin, line);) {
      std::cout << dump_json(answer(tokenizer, parse_json(line, "the request"))) << '\n';
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
