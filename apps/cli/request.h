// From flags and files to the JSON of a request.
#pragma once

#include <string>
#include <string_view>

#include "base/json.h"
#include "cli/commands.h"

namespace stretto::cli {

// The options that were given, as an object.
Json make_request(const RequestFlags& given);

// With those as the defaults of every request.
EngineOptions with_defaults(EngineOptions options, const RequestFlags& given);

// Rejects text that is not UTF-8, naming it by `what`.
Json make_text(std::string_view text, std::string_view what);

// An `image_url` part that holds the file.
Json make_image_part(std::string_view path);

Json make_user_message(std::string_view text, Json image_parts);

// The system message, if there is one, in a list.
Json opening_messages(const Conversation& conversation);

Json opening_images(const Conversation& conversation);

}  // namespace stretto::cli
