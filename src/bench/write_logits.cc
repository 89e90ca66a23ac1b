// For bench/accuracy.py, since no request returns more than the top of a distribution.
//
//   write_logits MODEL QUANTIZE DEVICE [KV_CACHE] < token ids > F32 logits, [tokens, vocabulary]
//
// They are the head's matmul with the final hidden rows, on the engine's own kernels, before any soft cap.

#include <cstdio>
#include <iostream>
#include <iterator>

#include "base/error.h"
#include "engine/open_model.h"
#include "runtime/runner.h"

namespace stretto {
namespace {

std::vector<float> compute_logits(LoadedModel& model, std::span<const Token> tokens) {
  Backend& backend = *model.backend;
  Target& target = *model.target;
  const int rows = static_cast<int>(tokens.size());
  const int width = target.traits().hidden_size;
  const int vocab_size = target.traits().vocab_size;
  if (rows == 0 || rows > model.memory.max_context) reject("expected 1 to {} tokens", model.memory.max_context);
  for (const Token token : tokens) {
    if (token < 0 || token >= vocab_size) reject("token {} is outside the vocabulary of {}", token, vocab_size);
  }

  CachePool pool(backend, model.memory.cache_bytes);
  SequenceCache cache(target.cache_layout(), pool);
  Runner runner(backend);
  const Rows hidden = runner.scratch().f32(rows, width);
  Plan plan;
  for (Row& row : plan.add_causal({&target, &cache}, 0, tokens)) {
    row.hidden = reinterpret_cast<float*>(hidden.slice(row.position, 1).data);
  }
  plan.reserve_slots();
  const Plan* const only = &plan;
  runner.submit({&only, 1});
  runner.wait();

  std::vector<float> logits(static_cast<size_t>(rows) * vocab_size);
  const Buffer memory = backend.allocate(std::span(logits).size_bytes());
  const Rows operand = runner.scratch().operand(rows, width);
  backend.combine({.a = hidden, .out = operand});
  backend.matmul({.x = operand, .weights = &target.head(), .out = {memory.get(), rows, vocab_size, vocab_size}});
  backend.submit();
  backend.wait();
  backend.download(memory.get(), std::as_writable_bytes(std::span(logits)));
  return logits;
}

void write_logits(std::span<char* const> arguments) {
  if (arguments.size() != 3 && arguments.size() != 4) reject("usage: write_logits MODEL QUANTIZE DEVICE [KV_CACHE]");
  const std::vector<Token> tokens(std::istream_iterator<Token>(std::cin), {});
  if (!std::cin.eof()) reject("the input holds something other than token ids");
  EngineOptions options{.model = arguments[0], .device = arguments[2], .quantize = arguments[1]};
  if (arguments.size() == 4) options.kv_cache = arguments[3];
  LoadedModel model = open_model(fetch_model(options, /*with_weights=*/true), options);
  const std::vector<float> logits = compute_logits(model, tokens);
  if (std::fwrite(logits.data(), sizeof(float), logits.size(), stdout) != logits.size())
    fail("cannot write the logits");
}

}  // namespace
}  // namespace stretto

int main(int argc, char** argv) {
  try {
    stretto::write_logits({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
