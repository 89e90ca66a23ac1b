// From a request's input to its tokens and images.
#pragma once

#include <functional>
#include <optional>

#include "decode/sequence.h"
#include "engine/request/messages.h"
#include "engine/request/prompt_input.h"
#include "engine/text_files.h"
#include "models/layers/vision_tower.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace stretto {

// Called before each slow step of preparing a request. It waits for a turn on the engine's bounded pool, and throws if
// the caller has gone.
using SlowStep = std::function<void()>;

// Safe to share between threads.
class PromptBuilder {
 public:
  // `vision` is null for a model that takes no images.
  PromptBuilder(const TextFiles& text, const VisionTraits* vision, int vocab_size, int max_context);

  PromptBuilder without_limit() const;  // One for which no prompt is too long.

  Prompt build(const PromptInput& input, const SlowStep& slow_step) const;

  // How much of the prompt the conversation's next turn will start with: all but the generation prompt.
  int stable_length(const PromptInput& input, const Prompt& prompt) const;

 private:
  std::vector<Token> encode_chat(const PromptInput& input, bool history_only, const SlowStep& slow_step,
                                 std::vector<std::string_view>& image_urls) const;
  MarkedText render(Json messages, const PromptInput& input, bool history_only) const;
  void add_images(std::span<const std::string_view> urls, const PromptInput& input, const SlowStep& slow_step,
                  Prompt& prompt) const;
  void check_length(std::string_view text, std::string_view field, const SlowStep& slow_step) const;

  const Tokenizer& tokenizer_;
  std::optional<ChatTemplate> chat_template_;
  TemplateTraits traits_;
  bool writes_tools_as_text_;
  const VisionTraits* vision_;
  int vocab_size_;
  int max_context_;
  size_t longest_token_ = 0;  // In bytes.
};

// The error for a prompt that leaves no room for a reply.
[[noreturn]] void reject_long_prompt(std::string_view field, const std::string& message);

}  // namespace stretto
