// How many requests are prepared at once. Each is submitted from within the one before, so nothing here is timed.

#include <gtest/gtest.h>

#include <array>

#include "base/json.h"
#include "engine/engine_core.h"

namespace stretto {
namespace {

// Whether a schema is compiled without waiting while `others` callers are in the midst of compiling theirs.
// `abandoned` is asked before each request's schema, and again whenever a caller has waited.
bool compiles_beside(EngineCore& engine, int others) {
  const Request request = engine.read(Json::parse(R"({
    "prompt": "Hi", "max_tokens": 1,
    "response_format": {"type": "json_schema", "json_schema": {"name": "count", "schema": {"type": "integer"}}}})"));
  const std::array requests = {request, request};
  int asked = 0;
  bool compiled = true;
  const auto abandoned = [&] {
    if (++asked == 1) return false;
    compiled = asked == 2 && others > 0 && compiles_beside(engine, others - 1);
    return !compiled;
  };
  try {
    engine.submit(std::span(requests).first(others > 0 ? 2 : 1), {.abandoned = abandoned});
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::kBusy) << error.what();
  }
  return compiled;
}

TEST(Preparation, ThreadsBoundsTheSchemasCompiledAtOnce) {
  for (const int threads : {1, 3}) {
    EngineOptions options;
    options.model = "tests/data/models/qwen3";
    options.device = "cpu";
    options.threads = threads;
    EngineCore engine(options);
    EXPECT_TRUE(compiles_beside(engine, threads - 1)) << threads;
    EXPECT_FALSE(compiles_beside(engine, threads)) << threads;
  }
}

}  // namespace
}  // namespace stretto
