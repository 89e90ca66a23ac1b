#include "engine/request/fill_in_middle.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace stretto {
namespace {

// The prompt is `prefix` and the text before the gap, `suffix` and the text after it, and then `middle`. Where there is
// no `middle`, the two halves come the other way round.
struct Markers {
  std::string_view prefix;
  std::string_view suffix;
  std::string_view middle;
};

constexpr Markers kMarkers[] = {
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"},  // Qwen, CodeGemma.
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},        // StarCoder.
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"},  // DeepSeek.
    {"[PREFIX]", "[SUFFIX]", ""},                            // Codestral.
};

// A middle ends with the document, not with a chat turn.
constexpr std::string_view kEndings[] = {"<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>",
                                         "<file_sep>"};

}  // namespace

void add_suffix(const Tokenizer& tokenizer, const std::string& suffix, Request& request, Prompt& prompt) {
  const auto* markers = std::ranges::find_if(kMarkers, [&](const Markers& m) {
    return tokenizer.find(m.prefix) && tokenizer.find(m.suffix) && (m.middle.empty() || tokenizer.find(m.middle));
  });
  if (markers == std::end(kMarkers)) {
    reject_field(
        "suffix",
        "suffix needs a model with fill-in-the-middle tokens, or a diffusion model in generation_mode diffusion");
  }
  if (request.input.messages) reject_field("suffix", "suffix needs a raw prompt with this model, not messages");

  // A BOS token stays in front.
  std::vector<Token>& tokens = prompt.tokens;
  const std::vector<Token> opening = tokenizer.encode("", /*add_special_tokens=*/true);
  const auto start = std::ranges::mismatch(tokens, opening).in1 - tokens.begin();
  tokens.insert(tokens.begin() + start, *tokenizer.find(markers->prefix));

  std::vector<Token> after = tokenizer.encode(suffix, /*add_special_tokens=*/false);
  after.insert(after.begin(), *tokenizer.find(markers->suffix));
  tokens.insert(markers->middle.empty() ? tokens.begin() + start : tokens.end(), after.begin(), after.end());
  if (!markers->middle.empty()) tokens.push_back(*tokenizer.find(markers->middle));

  if (request.ignore_eos) return;
  for (const std::string_view ending : kEndings) {
    if (const auto token = tokenizer.find(ending)) request.settings.stop_tokens.push_back(*token);
  }
}

}  // namespace stretto
