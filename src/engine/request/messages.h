// From OpenAI's form of messages to the one that chat templates expect.
#pragma once

#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "text/chat_template.h"

namespace stretto {

// Stands for an image in a message's text, for a template that takes no content parts. Two noncharacters enclose it.
inline constexpr std::string_view kImageMark = "\xEF\xB7\x90image\xEF\xB7\x91";

// Checks the messages, parses the arguments of tool calls, and lifts out the images' URLs, which point into `messages`.
Json normalize_messages(const Json& messages, const ChatTemplate& chat_template,
                        std::vector<std::string_view>& image_urls);

// Replaces each kImageMark by `placeholder`, as trusted text.
MarkedText replace_image_marks(const MarkedText& marked, std::string_view placeholder);

}  // namespace stretto
