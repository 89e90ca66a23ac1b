#include "engine/request/prompt_builder.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "base/json.h"
#include "base/keyed_random.h"
#include "engine/request/general_tools.h"
#include "engine/request/option_value.h"
#include "image/data_url.h"

namespace stretto {
namespace {

constexpr size_t kQuickTextBytes = 16 << 10;           // Tokenized in about a millisecond.
constexpr size_t kAlwaysTokenizedBytes = 1 << 20;      // Up to here, an exact count is worth its small cost.
constexpr std::string_view kEndMark = "\xEF\xB7\x92";  // A noncharacter.
constexpr size_t kMaxImages = 256;
constexpr int64_t kMaxRequestPixels = 2 * kMaxImagePixels;

uint64_t digest(const Image& image) {
  const std::string_view bytes(reinterpret_cast<const char*>(image.rgb.data()), image.rgb.size());
  return mix(std::hash<std::string_view>()(bytes)) + image.width;
}

}  // namespace

PromptBuilder::PromptBuilder(const TextFiles& text, const VisionTraits* vision, int vocab_size, int max_context)
    : tokenizer_(text.tokenizer),
      chat_template_(text.chat_template),
      traits_(text.chat_template ? TemplateTraits::probe(*text.chat_template) : TemplateTraits()),
      writes_tools_as_text_(text.syntax.form == CallForm::kGeneral),
      vision_(vision),
      vocab_size_(vocab_size),
      max_context_(max_context) {
  for (Token token = 0; token < tokenizer_.size(); ++token)
    longest_token_ = std::max(longest_token_, tokenizer_.bytes(token).size());
}

PromptBuilder PromptBuilder::without_limit() const {
  PromptBuilder copy = *this;
  copy.max_context_ = std::numeric_limits<int>::max();
  return copy;
}

void reject_long_prompt(std::string_view field, const std::string& message) {
  throw Error(ErrorKind::kInvalidArgument, message, std::string(field), ErrorCode::kContextLength);
}

// Tokenizing takes many times a text's size in memory, so a text that cannot fit is refused by its length alone.
void PromptBuilder::check_length(std::string_view text, std::string_view field, const SlowStep& slow_step) const {
  if (const size_t least = text.size() / longest_token_;
      text.size() > kAlwaysTokenizedBytes && least > static_cast<size_t>(max_context_)) {
    reject_long_prompt(
        field, strformat("the prompt has at least {} tokens, which leaves no room for a reply in a context of {}",
                         least, max_context_));
  }
  if (text.size() > kQuickTextBytes) slow_step();
}

Prompt PromptBuilder::build(const PromptInput& input, const SlowStep& slow_step) const {
  if (!!input.messages + !!input.text + !!input.token_ids != 1) {
    reject("a request needs exactly one of messages, prompt and prompt_token_ids");
  }
  Prompt prompt;
  if (input.messages) {
    reading_field("messages", [&] {
      std::vector<std::string_view> image_urls;
      prompt.tokens = encode_chat(input, /*history_only=*/false, slow_step, image_urls);
      if (!image_urls.empty()) add_images(image_urls, input, slow_step, prompt);
    });
    return prompt;
  }

  const auto refuse = [](const char* name) {
    reject_field(name, "{} applies only to messages, since a raw prompt has no template", name);
  };
  if (input.tools) refuse("tools");
  if (!or_null(input.template_variables).empty()) refuse("chat_template_kwargs");
  if (input.enable_thinking) refuse("enable_thinking");
  if (input.continue_final_message) refuse("continue_final_message");
  if (input.token_ids) {
    prompt.tokens = OptionValue("prompt_token_ids", *input.token_ids, {}, vocab_size_).tokens();
  } else {
    if (!input.text->is_string()) OptionValue("prompt", *input.text, {}, 0).refuse("a string");
    const auto& text = input.text->get_ref<const std::string&>();
    check_length(text, "prompt", slow_step);
    prompt.tokens = tokenizer_.encode(text, input.add_special_tokens);
  }
  return prompt;
}

int PromptBuilder::stable_length(const PromptInput& input, const Prompt& prompt) const {
  const int size = static_cast<int>(prompt.tokens.size());
  if (!input.messages || input.continue_final_message) return size;
  std::vector<std::string_view> image_urls;
  const std::vector<Token> history = encode_chat(
      input, /*history_only=*/true, [] {}, image_urls);
  int length = 0;
  auto image = prompt.image_keys.begin();
  for (const Token token : history) {
    if (image != prompt.image_keys.end() && token == vision_->placeholder) {
      length = image->end + (length < image->begin ? 1 : 0);  // With the tokens around the cells, if they were added.
      ++image;
    } else if (length < size && prompt.tokens[length] == token) {
      ++length;
    } else {
      break;
    }
  }
  return length;
}

// As in transformers, a final message is continued by cutting the prompt at a mark that was put at its end. If the
// template trims the blank after that mark, it would have trimmed the message too.
MarkedText PromptBuilder::render(Json messages, const PromptInput& input, bool history_only) const {
  const Json none;
  const Json& tools = or_null(input.tools);
  if (writes_tools_as_text_)
    messages = write_tools_as_text(std::move(messages), or_null(input.tool_choice) == "none" ? none : tools);
  messages = adapt_messages(std::move(messages), traits_);

  Json variables = or_null(input.template_variables);
  if (input.enable_thinking) variables["enable_thinking"] = *input.enable_thinking;
  if (input.continue_final_message) {
    Json& content = messages.back()["content"];
    if (member(variables, "add_generation_prompt") == true || messages.back().contains("tool_calls")) {
      reject_field("continue_final_message",
                   "continue_final_message cannot go with add_generation_prompt, or after tool calls");
    }
    if (content.is_array() && (content.empty() || !content.back().contains("text")))
      content.push_back({{"type", "text"}, {"text", ""}});
    (content.is_array() ? content.back()["text"] : content).get_ref<std::string&>() += std::string(kEndMark) + ' ';
  }
  if (history_only || input.continue_final_message) variables["add_generation_prompt"] = false;
  MarkedText marked = chat_template_->render(messages, tools, variables);
  if (!input.continue_final_message) return marked;

  size_t end = marked.text.rfind(kEndMark);
  if (end == std::string::npos) {
    reject_field("continue_final_message", "continue_final_message: the chat template leaves the last message out");
  }
  if (marked.text[end + kEndMark.size()] != ' ') end = marked.text.substr(0, end).find_last_not_of(kBlanks) + 1;
  marked.text.resize(end);
  std::erase_if(marked.untrusted, [&](const ByteRange& range) { return range.begin >= end; });
  if (!marked.untrusted.empty()) marked.untrusted.back().end = std::min(marked.untrusted.back().end, end);
  return marked;
}

std::vector<Token> PromptBuilder::encode_chat(const PromptInput& input, bool history_only, const SlowStep& slow_step,
                                              std::vector<std::string_view>& image_urls) const {
  if (!chat_template_) reject("this checkpoint has no chat template, so it takes a raw prompt and not messages");
  Json messages = normalize_messages(*input.messages, traits_, image_urls);
  if (!image_urls.empty() && vision_ == nullptr) reject("this model takes no images");
  MarkedText text = render(std::move(messages), input, history_only);
  if (!image_urls.empty()) text = replace_image_marks(text, tokenizer_.bytes(vision_->placeholder));
  if (input.trust_control_tokens) text.untrusted.clear();
  check_length(text.text, "messages", slow_step);
  return tokenizer_.encode(text);
}

void PromptBuilder::add_images(std::span<const std::string_view> urls, const PromptInput& input,
                               const SlowStep& slow_step, Prompt& prompt) const {
  if (urls.size() > kMaxImages) reject("the request has {} images; the limit is {}", urls.size(), kMaxImages);
  if (const auto places = std::ranges::count(prompt.tokens, vision_->placeholder); places != std::ssize(urls)) {
    reject("the request has {} images, but its rendered prompt has {} places for them", urls.size(), places);
  }
  const int budget =
      std::min(input.max_image_cells > 0 ? input.max_image_cells : vision_->max_cells, vision_->max_side_cells);
  std::vector<Token> tokens;
  int64_t pixels = 0;
  for (const Token token : prompt.tokens) {
    if (token != vision_->placeholder) {
      tokens.push_back(token);
      continue;
    }
    if (std::ssize(tokens) >= max_context_) {
      reject_long_prompt(
          "messages",
          strformat("with its images, the prompt leaves no room for a reply in a context of {}", max_context_));
    }
    slow_step();
    const Image original = decode_image(decode_data_url(urls[prompt.images.size()]));
    pixels += int64_t{original.width} * original.height;
    if (pixels > kMaxRequestPixels) reject("the request's images have more than {} pixels in all", kMaxRequestPixels);
    const ImageSize size = vision_->fit ? vision_->fit({original.width, original.height}, budget)
                                        : fit_to_budget(original.width, original.height, budget, vision_->cell_pixels);
    prompt.images.push_back(std::make_shared<Image>(resize_bicubic(original, size.width, size.height)));
    const int cells = (size.width / vision_->cell_pixels) * (size.height / vision_->cell_pixels);
    // Qwen's templates write the tokens around an image themselves, and Gemma's leave them to the processor.
    const bool wraps = tokens.empty() || tokens.back() != vision_->begin;
    if (wraps) tokens.push_back(vision_->begin);
    const int begin = static_cast<int>(tokens.size());
    prompt.image_keys.push_back({begin, begin + cells, digest(*prompt.images.back())});
    tokens.insert(tokens.end(), cells, vision_->placeholder);
    if (wraps) tokens.push_back(vision_->end);
  }
  prompt.tokens = std::move(tokens);
}

}  // namespace stretto
