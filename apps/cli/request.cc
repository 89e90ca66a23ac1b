#include "cli/request.h"

#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "cli/input.h"
#include "cli/text_layout.h"
#include "image/data_url.h"
#include "image/image.h"

namespace stretto::cli {
namespace {

// What is not JSON goes on as a string, for the engine to take or to refuse in its own words.
Json parse_value(const OptionInfo& option, const std::string& text) {
  if (option.type == OptionType::kString) return make_text(text, option.name);
  if (text.starts_with('{') || text.starts_with('[')) return parse_json(text, option.name, ErrorKind::kInvalidArgument);
  try {
    return parse_json(text, option.name);
  } catch (const Error&) {
    char* end = nullptr;
    const double number = std::strtod(text.c_str(), &end);  // People write .5 and +1.
    return !text.empty() && *end == '\0' && std::isfinite(number) ? Json(number) : make_text(text, option.name);
  }
}

}  // namespace

Json make_request(const RequestFlags& given) {
  Json request = Json::object();
  if (!given.gen_kwargs.empty()) request = parse_json(given.gen_kwargs, "--gen-kwargs", ErrorKind::kInvalidArgument);
  if (!request.is_object()) reject("--gen-kwargs takes a JSON object, not {}", given.gen_kwargs);
  for (const RequestFlag& flag : given.flags) request.erase(flag.option->name);
  for (const auto& [option, text] : given.flags) {
    if (option->type == OptionType::kStrings) {
      request[option->name].push_back(make_text(text, option->name));
    } else {
      request[option->name] = parse_value(*option, text);
    }
  }
  return request;
}

EngineOptions with_defaults(EngineOptions options, const RequestFlags& given) {
  options.request_defaults = dump_json(make_request(given));
  return options;
}

Json make_text(std::string_view text, std::string_view what) {
  if (!is_utf8(text)) reject("{} is not UTF-8 text", what);
  return text;
}

Json make_image_part(std::string_view path) {
  const std::string file = Input(path).read_bytes();
  const std::span<const std::byte> bytes = std::as_bytes(std::span(file));
  try {
    decode_image(bytes);  // The engine would refuse it only after loading, and without the file's name.
  } catch (const Error& error) {
    throw_error(error.kind(), strformat("{}: {}", path, error.what()));
  }
  Json part;
  part["type"] = "image_url";
  part["image_url"]["url"] = make_data_url(bytes);
  return part;
}

Json make_user_message(std::string_view text, Json image_parts) {
  Json content = make_text(text, "the prompt");
  if (!image_parts.empty()) {
    image_parts.push_back({{"type", "text"}, {"text", std::move(content)}});
    content = std::move(image_parts);
  }
  return {{"role", "user"}, {"content", std::move(content)}};
}

Json opening_messages(const Conversation& conversation) {
  Json messages = Json::array();
  if (conversation.system) {
    messages.push_back({{"role", "system"}, {"content", make_text(*conversation.system, "--system")}});
  }
  return messages;
}

Json opening_images(const Conversation& conversation) {
  Json parts = Json::array();
  for (const std::string& path : conversation.images) parts.push_back(make_image_part(path));
  return parts;
}

}  // namespace stretto::cli
