// From OpenAI's form of messages to the one that a chat template takes. A client resends its history on every turn, so
// whatever can be given a meaning is adapted and not refused.
#pragma once

#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "text/chat_template.h"

namespace stretto {

// Stands for an image in a message's text, for a template that takes no content parts. Two noncharacters enclose it.
inline constexpr std::string_view kImageMark = "\xEF\xB7\x90image\xEF\xB7\x91";

// The shapes of conversation that a template takes. They are found by rendering small examples.
struct TemplateTraits {
  static TemplateTraits probe(const ChatTemplate& chat_template);

  bool user_parts = false;   // A user's content as a list of parts.
  bool tool_images = false;  // A tool's too, with a place for its images.
  bool developer_role = false;
  bool system_role = false;     // As the first message,
  bool later_systems = false;   // and also anywhere else.
  bool repeated_roles = false;  // Two user messages in a row.
  bool any_call_ids = false;    // Some of Mistral's demand nine letters or digits.
  bool several_calls = false;   // In one message.
};

// Checks the messages, parses the arguments of tool calls, and lifts out the images' URLs, which point into `messages`.
Json normalize_messages(const Json& messages, const TemplateTraits& traits, std::vector<std::string_view>& image_urls);

// Rearranges normalized messages into a shape that the template takes. No text is lost.
Json adapt_messages(Json messages, const TemplateTraits& traits);

// Appends a paragraph, or a list of parts, to a message's content.
void append_content(Json& content, const Json& more);

// Replaces each kImageMark by `placeholder`, as trusted text.
MarkedText replace_image_marks(const MarkedText& marked, std::string_view placeholder);

}  // namespace stretto
