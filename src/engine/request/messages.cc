#include "engine/request/messages.h"

#include "base/error.h"
#include "base/json.h"

namespace stretto {
namespace {

const std::string* find_string(const Json& object, std::string_view key) {
  const auto found = object.is_object() ? object.find(key) : object.end();
  return found != object.end() ? found->get_ptr<const std::string*>() : nullptr;
}

std::string_view image_url(const Json& part, const std::string& where) {
  const std::string* url = find_string(part, "image_url");
  if (url == nullptr && part.contains("image_url")) url = find_string(part["image_url"], "url");
  if (url == nullptr) reject("{} has an image_url part with no url", where);
  return *url;
}

Json normalize_parts(const Json& parts, const std::string& where, bool keep_parts,
                     std::vector<std::string_view>& image_urls) {
  Json kept = Json::array();
  std::string flat;
  bool after_text = false;
  for (const Json& part : parts) {
    const std::string* type = find_string(part, "type");
    if (type == nullptr) reject("{} has a content part with no type", where);
    if (*type == "image_url") {
      image_urls.push_back(image_url(part, where));
      kept.push_back({{"type", "image"}});
      flat += kImageMark;
      after_text = false;
    } else if (*type == "text" || *type == "refusal") {
      const std::string* text = find_string(part, *type);
      if (text == nullptr) reject("{} has a {} part with no {}", where, *type, *type);
      kept.push_back({{"type", "text"}, {"text", *text}});
      flat += (after_text ? "\n" : "") + *text;
      after_text = true;
    } else {
      reject("{} has a content part of type '{}'; expected text or image_url", where, type->substr(0, 40));
    }
  }
  return keep_parts ? kept : Json(flat);
}

void parse_call_arguments(Json& calls, const std::string& where) {
  if (!calls.is_array()) reject("{}.tool_calls must be a list", where);
  for (Json& call : calls) {
    if (!call.is_object() || !call.contains("function")) continue;
    const std::string* text = find_string(call["function"], "arguments");
    if (text == nullptr) continue;
    call["function"]["arguments"] =
        text->empty() ? Json::object() : parse_json(*text, where + ": a call's arguments", ErrorKind::kInvalidArgument);
  }
}

}  // namespace

Json normalize_messages(const Json& messages, const ChatTemplate& chat_template,
                        std::vector<std::string_view>& image_urls) {
  if (!messages.is_array() || messages.empty()) reject("messages must be a list of at least one message");
  const bool knows_developer = chat_template.source().find("developer") != std::string::npos;
  Json normalized = Json::array();
  for (const Json& given : messages) {
    const std::string where = strformat("messages[{}]", normalized.size());
    const std::string* role = find_string(given, "role");
    if (role == nullptr) reject("{} must be an object with a role", where);
    if (*role != "system" && *role != "developer" && *role != "user" && *role != "assistant" && *role != "tool") {
      reject("{} has the role '{}'; expected system, developer, user, assistant or tool", where, role->substr(0, 40));
    }
    Json message = given;
    if (*role == "developer" && !knows_developer) message["role"] = "system";

    Json& content = message["content"];
    if (content.is_array()) {
      const bool keep_parts = chat_template.iterates_content() && *role == "user";
      content = normalize_parts(given["content"], where, keep_parts, image_urls);
    } else if (content.is_null() && *role == "assistant") {
      content = "";
    } else if (!content.is_string()) {
      reject("{}.content must be a string or a list of parts", where);
    }
    if (const auto calls = message.find("tool_calls"); calls != message.end() && !calls->is_null()) {
      parse_call_arguments(*calls, where);
    }
    normalized.push_back(std::move(message));
  }
  return normalized;
}

MarkedText replace_image_marks(const MarkedText& marked, std::string_view placeholder) {
  MarkedText result;
  auto range = marked.untrusted.begin();
  for (size_t begin = 0;;) {
    const size_t end = std::min(marked.text.find(kImageMark, begin), marked.text.size());
    const size_t offset = result.text.size();
    result.text.append(marked.text, begin, end - begin);
    for (; range != marked.untrusted.end() && range->begin < end; ++range) {
      const ByteRange part{std::max(range->begin, begin), std::min(range->end, end)};
      if (part.begin < part.end) result.untrusted.push_back({part.begin - begin + offset, part.end - begin + offset});
      if (range->end > end) break;  // It goes on after the mark.
    }
    if (end == marked.text.size()) return result;
    result.text += placeholder;
    begin = end + kImageMark.size();
  }
}

}  // namespace stretto
