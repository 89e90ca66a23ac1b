// From a request's input to its tokens and images.
#pragma once

#include <filesystem>
#include <optional>

#include "decode/sequence.h"
#include "engine/request/request.h"
#include "models/layers/vision_tower.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace stretto {

// Safe to share between threads.
class PromptBuilder {
 public:
  // `vision` is null for a model that takes no images.
  PromptBuilder(const Tokenizer& tokenizer, std::optional<ChatTemplate> chat_template, const VisionTraits* vision,
                int vocab_size, int max_context);

  // `fields` is the request that `request` was read from.
  Prompt build(const Json& fields, const Request& request) const;

  // How much of the prompt the conversation's next turn will start with: all but the generation prompt.
  int stable_length(const Json& fields, const Request& request, const Prompt& prompt) const;

 private:
  std::vector<Token> encode_chat(const Json& fields, const Request& request, bool history_only,
                                 std::vector<std::string_view>& image_urls) const;
  void add_images(std::span<const std::string_view> urls, const Request& request, Prompt& prompt) const;

  const Tokenizer& tokenizer_;
  std::optional<ChatTemplate> chat_template_;
  const VisionTraits* vision_;
  int vocab_size_;
  int max_context_;
};

}  // namespace stretto
