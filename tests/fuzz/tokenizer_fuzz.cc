// The input is a tokenizer.json, then a zero byte and a text to encode with it.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace stretto;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::string_view json = input.substr(0, input.find('\0'));
  const std::string text = "It's <s>  12 e\u0301\n\n龘" + std::string(input.substr(json.size()));
  std::string decoded;
  try {
    const Tokenizer tokenizer = Tokenizer::parse(json);
    decoded = tokenizer.decode(tokenizer.encode(text, true), false);
    decoded += tokenizer.decode(tokenizer.encode(MarkedText{text, {{6, text.size() / 2}}}), true);
  } catch (const Error&) {
    return 0;
  }
  STRETTO_CHECK(valid_utf8_size(decoded) == decoded.size());
  return 0;
}
