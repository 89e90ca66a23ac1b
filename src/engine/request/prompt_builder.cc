#include "engine/request/prompt_builder.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/keyed_random.h"
#include "engine/request/messages.h"
#include "engine/request/option_value.h"
#include "image/data_url.h"

namespace stretto {
namespace {

constexpr size_t kMaxImages = 256;
constexpr int64_t kMaxRequestPixels = 2 * kMaxImagePixels;

uint64_t digest(const Image& image) {
  const std::string_view bytes(reinterpret_cast<const char*>(image.rgb.data()), image.rgb.size());
  return mix(std::hash<std::string_view>()(bytes)) + image.width;
}

}  // namespace

PromptBuilder::PromptBuilder(const Tokenizer& tokenizer, std::optional<ChatTemplate> chat_template,
                             const VisionTraits* vision, int vocab_size, int max_context)
    : tokenizer_(tokenizer),
      chat_template_(std::move(chat_template)),
      vision_(vision),
      vocab_size_(vocab_size),
      max_context_(max_context) {}

Prompt PromptBuilder::build(const Json& fields, const Request& request) const {
  const Json& text = member(fields, "prompt");
  const Json& ids = member(fields, "prompt_token_ids");
  const bool is_chat = !member(fields, "messages").is_null();
  if (is_chat + !text.is_null() + !ids.is_null() != 1) {
    reject("a request needs exactly one of messages, prompt and prompt_token_ids");
  }

  Prompt prompt;
  if (is_chat) {
    std::vector<std::string_view> image_urls;
    prompt.tokens = encode_chat(fields, request, /*history_only=*/false, image_urls);
    if (!image_urls.empty()) add_images(image_urls, request, prompt);
  } else {
    for (const char* name : {"tools", "chat_template_kwargs", "enable_thinking"}) {
      if (!member(fields, name).empty())
        reject("{} applies only to messages, since a raw prompt has no template", name);
    }
    prompt.tokens = text.is_null()
                        ? OptionValue("prompt_token_ids", ids, {}, vocab_size_).tokens()
                        : tokenizer_.encode(OptionValue("prompt", text, {}, 0).string(), request.add_special_tokens);
  }
  return prompt;
}

int PromptBuilder::stable_length(const Json& fields, const Request& request, const Prompt& prompt) const {
  const int size = static_cast<int>(prompt.tokens.size());
  if (member(fields, "messages").is_null()) return size;
  std::vector<std::string_view> image_urls;
  const std::vector<Token> history = encode_chat(fields, request, /*history_only=*/true, image_urls);
  int length = 0;
  auto image = prompt.image_keys.begin();
  for (const Token token : history) {
    if (image != prompt.image_keys.end() && length + 1 == image->begin) {
      length = image++->end + 1;  // The placeholder, with the tokens around the cells.
    } else if (length < size && prompt.tokens[length] == token) {
      ++length;
    } else {
      break;
    }
  }
  return length;
}

std::vector<Token> PromptBuilder::encode_chat(const Json& fields, const Request& request, bool history_only,
                                              std::vector<std::string_view>& image_urls) const {
  if (!chat_template_) reject("this checkpoint has no chat template, so it takes a raw prompt and not messages");
  const Json messages = normalize_messages(member(fields, "messages"), *chat_template_, image_urls);
  if (!image_urls.empty() && vision_ == nullptr) reject("this model takes no images");

  Json variables = member(fields, "chat_template_kwargs");
  if (request.enable_thinking) variables["enable_thinking"] = *request.enable_thinking;
  if (history_only) variables["add_generation_prompt"] = false;
  const Json& tools = member(fields, "tools");
  MarkedText text = chat_template_->render(messages, tools.empty() ? Json() : tools, variables);
  if (!image_urls.empty()) text = replace_image_marks(text, tokenizer_.bytes(vision_->placeholder));
  if (request.trust_control_tokens) text.untrusted.clear();
  return tokenizer_.encode(text);
}

void PromptBuilder::add_images(std::span<const std::string_view> urls, const Request& request, Prompt& prompt) const {
  if (urls.size() > kMaxImages) reject("the request has {} images; the limit is {}", urls.size(), kMaxImages);
  if (const auto places = std::ranges::count(prompt.tokens, vision_->placeholder); places != std::ssize(urls)) {
    reject("the request has {} images, but its rendered prompt has {} places for them", urls.size(), places);
  }
  const int budget =
      std::min(request.max_image_cells > 0 ? request.max_image_cells : vision_->max_cells, vision_->max_side_cells);
  std::vector<Token> tokens;
  int64_t pixels = 0;
  for (const Token token : prompt.tokens) {
    if (token != vision_->placeholder) {
      tokens.push_back(token);
      continue;
    }
    if (std::ssize(tokens) >= max_context_) {
      reject("with its images, the prompt leaves no room for a reply in a context of {}", max_context_);
    }
    const Image original = decode_image(decode_data_url(urls[prompt.images.size()]));
    pixels += int64_t{original.width} * original.height;
    if (pixels > kMaxRequestPixels) reject("the request's images have more than {} pixels in all", kMaxRequestPixels);
    const ImageSize size = fit_to_budget(original.width, original.height, budget, vision_->cell_pixels);
    prompt.images.push_back(resize_bicubic(original, size.width, size.height));
    const int cells = (size.width / vision_->cell_pixels) * (size.height / vision_->cell_pixels);
    const int begin = static_cast<int>(tokens.size()) + 1;
    prompt.image_keys.push_back({begin, begin + cells, digest(prompt.images.back())});
    tokens.push_back(vision_->begin);
    tokens.insert(tokens.end(), cells, vision_->placeholder);
    tokens.push_back(vision_->end);
  }
  prompt.tokens = std::move(tokens);
}

}  // namespace stretto
