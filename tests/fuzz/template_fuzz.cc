// The input is a template, then optionally a zero byte and the text of a user's message.
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "stretto/error.h"
#include "text/jinja/analysis.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/parser.h"

namespace stretto::jinja {
namespace {

// Small, so that an input that runs into a limit costs the fuzzer little.
constexpr Limits kFuzzLimits = {.steps = 100'000, .memory_bytes = 4 << 20, .text_bytes = 1 << 16, .list_items = 10'000};

void render_and_check(std::string_view source, std::string_view content) {
  const Program program = parse(source);
  iterates_content(program);

  Arena arena(kFuzzLimits);
  Dict& message = Dict::make(arena);
  message.set(Text("role"), Text("user"));
  message.set(Text("content"), Text::untrusted(arena, content));
  List messages;
  messages.append(arena, message);
  Dict& variables = Dict::make(arena);
  variables.set(Text("messages"), messages);

  const MarkedText rendered = render(program, arena, variables);
  if (rendered.text.size() > kFuzzLimits.text_bytes) std::abort();
  if (content.empty() && !rendered.untrusted.empty()) std::abort();
}

}  // namespace
}  // namespace stretto::jinja

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const size_t zero = input.find('\0');
  try {
    stretto::jinja::render_and_check(input.substr(0, zero), zero < size ? input.substr(zero + 1) : "");
  } catch (const stretto::Error& error) {
    if (std::string_view(error.what()).find('\n') != std::string_view::npos) std::abort();
  }
  return 0;
}
