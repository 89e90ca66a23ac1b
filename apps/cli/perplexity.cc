// `perplexity`: how well a model predicts a text.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "cli/input.h"
#include "cli/request.h"
#include "cli/status_line.h"

namespace stretto::cli {
namespace {

constexpr int kDefaultWindow = 2048;

std::vector<int32_t> tokenize(const Engine& engine, std::string_view text, bool add_special_tokens) {
  return engine.tokenize(dump_json({{"prompt", text}, {"add_special_tokens", add_special_tokens}}));
}

// The tokens that the tokenizer puts before every text, such as BOS.
std::vector<int32_t> opening_tokens(const Engine& engine) {
  std::vector<int32_t> tokens = tokenize(engine, "a", true);
  tokens.erase(std::ranges::find(tokens, tokenize(engine, "a", false).front()), tokens.end());
  return tokens;
}

}  // namespace

// The text is cut into windows that do not overlap. Each starts with the opening tokens, and every token of the text
// that has another before it in its window is scored.
int run(const PerplexityCommand& command) {
  const Json text = make_text(Input(command.file).read_text(), command.file);
  EngineOptions options = command.engine;
  options.prefix_cache = false;
  Engine engine = load_engine(options);
  const int window =
      options.max_context > 0 ? options.max_context : std::min(kDefaultWindow, engine.info().max_context);
  const std::vector<int32_t> opening = opening_tokens(engine);
  const std::vector<int32_t> tokens = tokenize(engine, text.get_ref<const std::string&>(), false);
  if (window <= std::ssize(opening)) reject("--max-context {} leaves no room for the text", window);

  StatusLine status;
  double loss = 0;
  size_t scored = 0;
  const size_t stride = window - opening.size();
  for (size_t begin = 0; begin < tokens.size(); begin += stride) {
    status.show(strformat("{} of {} tokens", begin, tokens.size()));
    const size_t count = std::min(stride, tokens.size() - begin);
    std::vector<int32_t> prompt = opening;
    prompt.insert(prompt.end(), tokens.begin() + begin, tokens.begin() + begin + count);
    Generation generation =
        engine.submit(dump_json({{"prompt_token_ids", prompt}, {"prompt_logprobs", 0}, {"max_tokens", 0}}));
    const std::span<const OutputToken> scores = generation.result().prompt_logprobs;
    for (const OutputToken& token : scores.last(std::min(count, scores.size()))) {
      loss -= token.logprob;
      ++scored;
    }
  }
  status.clear();
  if (scored == 0) reject("{} is too short: it has no token to predict", command.file);

  const double mean = loss / static_cast<double>(scored);
  if (command.json) {
    Output::results().write_json_line(
        dump_json({{"perplexity", std::exp(mean)}, {"loss", mean}, {"tokens", scored}, {"window", window}}));
  } else {
    Output::results().write(
        strformat("Perplexity {:.4f} over {} tokens, in windows of {}\n", std::exp(mean), scored, window));
  }
  return kExitSuccess;
}

}  // namespace stretto::cli
