#include "engine/request/messages.h"

#include <algorithm>
#include <initializer_list>
#include <map>
#include <string>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "base/json.h"
#include "engine/request/option_value.h"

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

// Templates need an object. Text that is not one, as when a call was cut short, is shown to the model as it was.
Json arguments_object(const Json& arguments) {
  if (arguments.is_object()) return arguments;
  const std::string text = arguments.is_string() ? arguments.get<std::string>() : dump_json(arguments);
  if (trim(text).empty() || text == "null") return Json::object();
  try {
    const Json parsed = parse_json(text, "arguments");
    if (parsed.is_object() || parsed.is_string()) return arguments_object(parsed);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the text is kept below.
  }
  return {{"unparsed_arguments", text}};
}

void normalize_calls(Json& message, const std::string& where) {
  const Json& calls = member(message, "tool_calls");
  if (calls.empty()) {
    message.erase("tool_calls");  // Some templates go by the key alone.
    return;
  }
  if (!calls.is_array()) reject("{}.tool_calls must be a list", where);
  for (Json& call : message["tool_calls"]) {
    if (!call.is_object()) reject("{}.tool_calls must be a list of objects", where);
    Json& function = member(call, "function").is_object() ? call["function"] : call;
    function["arguments"] = arguments_object(Json(member(function, "arguments")));
  }
}

bool is_instruction(const Json& message) { return message["role"] == "system" || message["role"] == "developer"; }

Json as_parts(const Json& content) {
  return content.is_array() ? content : Json::array({{{"type", "text"}, {"text", content}}});
}

// Opening instructions become one. A later one stays in its place, which keeps the cached prefix, as a user's message.
Json merge_instructions(Json messages, const TemplateTraits& traits) {
  Json merged = Json::array();
  bool joins_next = false;
  for (Json& message : messages) {
    const bool instructs = is_instruction(message);
    const bool is_opening = instructs && traits.system_role && (merged.empty() || is_instruction(merged.back()));
    if (instructs && !is_opening) message["role"] = "user";
    const bool follows_user = !merged.empty() && merged.back()["role"] == "user" && message["role"] == "user";
    if ((is_opening && !merged.empty()) || (follows_user && (instructs || joins_next))) {
      append_content(merged.back()["content"], message["content"]);
    } else {
      merged.push_back(std::move(message));
    }
    joins_next = instructs;
  }
  return merged;
}

Json merge_repeated_roles(Json messages) {
  Json merged = Json::array();
  for (Json& message : messages) {
    const bool repeats = !merged.empty() && merged.back()["role"] == message["role"] && message["role"] != "tool";
    if (!repeats || merged.back().contains("tool_calls")) {
      merged.push_back(std::move(message));
      continue;
    }
    append_content(merged.back()["content"], message["content"]);
    if (message.contains("tool_calls")) merged.back()["tool_calls"] = std::move(message["tool_calls"]);
  }
  return merged;
}

// Each call gets a message of its own, which its result follows.
Json split_calls(Json messages) {
  Json split = Json::array();
  for (auto message = messages.begin(); message != messages.end();) {
    const Json calls = member(*message, "tool_calls");
    const auto next =
        std::find_if(message + 1, messages.end(), [](const Json& later) { return later["role"] != "tool"; });
    std::vector<Json> results(message + 1, next);
    if (calls.empty()) split.push_back(*message);
    for (const Json& call : calls) {
      (*message)["tool_calls"] = Json::array({call});
      split.push_back(std::exchange(*message, {{"role", "assistant"}, {"content", ""}}));
      const auto answers = [&](const Json& result) { return member(result, "tool_call_id") == member(call, "id"); };
      if (const auto result = std::ranges::find_if(results, answers); result != results.end()) {
        split.push_back(std::move(*result));
        results.erase(result);
      }
    }
    for (Json& result : results) split.push_back(std::move(result));
    message = next;
  }
  return split;
}

void renumber_calls(Json& messages) {
  std::map<std::string, size_t> numbers;
  const auto renumber = [&](Json& id) {
    id = strformat("call{:05}", numbers.try_emplace(dump_json(id), numbers.size()).first->second);
  };
  for (Json& message : messages) {
    if (message["role"] == "tool") renumber(message["tool_call_id"]);
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) renumber(call["id"]);
  }
}

}  // namespace

TemplateTraits TemplateTraits::probe(const ChatTemplate& chat_template) {
  const auto say = [](const char* role, const Json& content) { return Json{{"role", role}, {"content", content}}; };
  const auto render = [&](const std::vector<Json>& messages) {
    try {
      return chat_template.render(messages, nullptr, nullptr).text;
    } catch (const Error&) {
      return std::string();
    }
  };
  const auto shows = [&](const std::vector<Json>& messages, std::initializer_list<const char*> words) {
    const std::string text = render(messages);
    return std::ranges::all_of(words, [&](const char* word) { return text.find(word) != std::string::npos; });
  };
  const auto tool_turn = [&](const char* id, size_t calls, const Json& result) {
    const Json function = {{"name", "f"}, {"arguments", Json::object()}};
    std::vector<Json> messages = {say("user", "@a"), say("assistant", "")};
    messages[1]["tool_calls"] = std::vector(calls, Json{{"id", id}, {"type", "function"}, {"function", function}});
    messages.insert(messages.end(), calls, Json{{"role", "tool"}, {"tool_call_id", id}, {"content", result}});
    return messages;
  };
  const bool takes_calls = shows(tool_turn("call00000", 1, "@b"), {"@a"});
  const Json text = {{"type", "text"}, {"text", "@b"}};
  const std::string with_image = render(tool_turn("call00000", 1, Json::array({text, {{"type", "image"}}})));
  const bool prints_parts =
      with_image.find("'@b'") != std::string::npos || with_image.find(R"(: "@b")") != std::string::npos;

  TemplateTraits traits{.user_parts = chat_template.iterates_content(),
                        .developer_role = chat_template.source().find("developer") != std::string::npos};
  traits.tool_images = with_image.find("@b") != std::string::npos && !prints_parts &&
                       with_image != render(tool_turn("call00000", 1, Json::array({text})));
  // A template that fails on every example, for want of some variable, is given the messages as they are.
  const bool is_opaque = !shows({say("user", "@a")}, {"@a"});
  traits.system_role = is_opaque || shows({say("system", "@a"), say("user", "@b")}, {"@a", "@b"});
  traits.later_systems =
      is_opaque || shows({say("system", "@a"), say(traits.developer_role ? "developer" : "system", "@b"),
                          say("user", "@c"), say("assistant", "@d"), say("system", "@e"), say("user", "@f")},
                         {"@a", "@b", "@e"});
  traits.repeated_roles = is_opaque || shows({say("user", "@a"), say("user", "@b")}, {"@a", "@b"});
  traits.any_call_ids = !takes_calls || shows(tool_turn("call_0", 1, "@b"), {"@a"});
  traits.several_calls = !takes_calls || shows(tool_turn("call00000", 2, "@b"), {"@a"});
  return traits;
}

void append_content(Json& content, const Json& more) {
  if (content.is_string() && more.is_string()) {
    auto& text = content.get_ref<std::string&>();
    const auto& addition = more.get_ref<const std::string&>();
    text += (text.empty() || addition.empty() ? "" : "\n\n") + addition;
    return;
  }
  content = as_parts(content);
  content.push_back({{"type", "text"}, {"text", "\n\n"}});
  for (const Json& part : as_parts(more)) content.push_back(part);
}

Json normalize_messages(const Json& messages, const TemplateTraits& traits, std::vector<std::string_view>& image_urls) {
  if (!messages.is_array() || messages.empty()) reject("messages must be a list of at least one message");
  Json normalized = Json::array();
  for (const Json& given : messages) {
    const std::string where = strformat("messages[{}]", normalized.size());
    const std::string* role = find_string(given, "role");
    if (role == nullptr) reject("{} must be an object with a role", where);
    if (*role != "system" && *role != "developer" && *role != "user" && *role != "assistant" && *role != "tool") {
      reject("{} has the role '{}'; expected system, developer, user, assistant or tool", where, role->substr(0, 40));
    }
    // A user's text under another name, such as Gemini's `parts`, would be answered as an empty message.
    if (*role == "user" && !given.contains("content") && given.size() > (given.contains("name") ? 2 : 1)) {
      reject("{} has no content, which is where its text must be", where);
    }
    Json message = given;
    if (*role == "developer" && !traits.developer_role) message["role"] = "system";

    Json& content = message["content"];
    if (content.is_array()) {
      const auto is_image = [](const Json& part) { return member(part, "type") == "image_url"; };
      const bool keep_parts = *role == "tool"
                                  ? traits.tool_images && std::any_of(content.begin(), content.end(), is_image)
                                  : *role == "user" && traits.user_parts;
      content = normalize_parts(given["content"], where, keep_parts, image_urls);
    } else if (content.is_null()) {
      content = "";
    } else if (!content.is_string()) {
      if (*role != "tool") reject("{}.content must be a string or a list of parts", where);
      content = dump_json(content);
    }
    normalize_calls(message, where);
    normalized.push_back(std::move(message));
  }
  return normalized;
}

Json adapt_messages(Json messages, const TemplateTraits& traits) {
  if (!traits.later_systems) messages = merge_instructions(std::move(messages), traits);
  if (!traits.repeated_roles) messages = merge_repeated_roles(std::move(messages));
  if (!traits.several_calls) messages = split_calls(std::move(messages));
  if (!traits.any_call_ids) renumber_calls(messages);
  return messages;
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
