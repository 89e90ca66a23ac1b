// The input is a byte of switches, then a reply in which the bytes from 0xF8 up stand for markers.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "text/reply_parser.h"
#include "text/utf8.h"

namespace stretto {
namespace {

constexpr Token kFirstMarker = 0xF8;
constexpr std::array<std::string_view, 8> kMarkers = {"<think>",      "</think>",     "<|channel>", "<channel|>",
                                                      "<|tool_call>", "<tool_call|>", "<|\"|>",     "<|python_tag|>"};
// The second family's calls have markers without tokens.
constexpr std::array<std::string_view, 3> kTemplates = {"", "<think><tool_call>", "<|python_tag|>"};

// Each id below the markers' is the byte of that value.
Tokenizer make_tokenizer() {
  Json description = parse_json(R"({"model": {"byte_fallback": true}, "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "_"}, "content": " "}, {"type": "ByteFallback"}]}})",
                                "the tokenizer");
  Token token = 0;
  for (; token < kFirstMarker; ++token) description["model"]["vocab"][strformat("<0x{:02X}>", token)] = token;
  for (const std::string_view marker : kMarkers) {
    description["added_tokens"].push_back({{"id", token++}, {"content", marker}, {"special", true}});
  }
  return Tokenizer::parse(dump_json(description));
}

void check_reply(uint8_t switches, std::span<const uint8_t> reply) {
  static const Tokenizer tokenizer = make_tokenizer();
  static const Json tools = parse_json(R"([{"function": {"name": "f", "parameters": {"properties": {
      "s": {"type": "string"}, "n": {"type": ["integer", "null"]}}}}}])",
                                       "the tools");
  ReplyOptions options = {.skip_special_tokens = (switches & 1) != 0, .parse_reasoning = (switches & 2) != 0};
  if ((switches & 4) != 0) options.tools = &tools;
  if ((switches & 8) != 0) options.stop = {"k>a", "a<", "aab"};
  ReplyParser parser(tokenizer, ReplySyntax::detect(tokenizer, kTemplates[(switches >> 4) % kTemplates.size()]), {},
                     options);
  for (size_t at = 0; at <= reply.size(); ++at) {
    ReplyDelta delta;
    if (at < reply.size()) {
      parser.push(reply[at], delta);
    } else {
      parser.finish(delta);
    }
    STRETTO_CHECK(valid_utf8_size(delta.content) == delta.content.size());
    STRETTO_CHECK(valid_utf8_size(delta.reasoning) == delta.reasoning.size());
    for (const ToolCall& call : delta.tool_calls) STRETTO_CHECK(parse_json(call.arguments, "a call").is_object());
  }
}

}  // namespace
}  // namespace stretto

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size > 0) stretto::check_reply(data[0], {data + 1, size - 1});
  return 0;
}
