// The request of /v1/responses, whose input is a list of items: messages, thoughts, calls and the calls' results.

#include <algorithm>
#include <climits>
#include <string>
#include <utility>

#include "base/format.h"
#include "server/openai/openai.h"
#include "server/openai/responses_format.h"
#include "server/wire/common_fields.h"
#include "server/wire/conversation.h"

namespace stretto::server {
namespace {

constexpr MissingFeature kMissingFromResponses[] = {
    {"background", "false"},
    {"context_management", "[]"},
    {"conversation", "", "use previous_response_id"},
    {"moderation"},
    {"prompt", "", "use instructions"},
    {"draft_frames", "false", "use /v1/chat/completions"},
    {"prompt_logprobs", "", "use /v1/chat/completions"},
};

// The store holds, by a response's id, the list of all items up to its end; and by an output item's id, that item.
Json find_stored(ResponseStore& store, const std::string& id, Json::value_t type, const char* param, const char* code) {
  const std::shared_ptr<const std::string> text = store.find(id);
  Json found = text ? parse_json(*text, "a stored response") : Json();
  if (found.type() == type) return found;
  throw HttpError(400, strformat("{}: '{:.80}' was not found; it was not stored, or has been dropped", param, id),
                  param, code);
}

// The request's own items, with each reference replaced by what it stands for.
Json take_input(Fields& fields, ResponseStore& store) {
  Json input = fields.take("input");
  if (input.is_string()) return Json::array({{{"role", "user"}, {"content", std::move(input)}}});
  if (input.is_null()) return Json::array();
  if (!input.is_array()) fields.refuse("input", "must be text or a list of items");
  size_t referred_bytes = 0;
  for (Json& item : input) {
    if (!item.contains("id") || !item["id"].is_string()) continue;
    if (item.size() > 1 && item.value("type", Json()) != "item_reference") continue;
    item = find_stored(store, item["id"].get<std::string>(), Json::value_t::object, "input", "item_not_found");
    referred_bytes += dump_json(item).size();
    if (referred_bytes > kMaxBodyBytes) fields.refuse("input", "refers to more than a request may hold");
  }
  return input;
}

Parts take_content(Fields& item, const char* name) {
  if (item.peek(name).is_string()) return {text_part(item.take_string(name))};
  Parts parts;
  for (Fields& part : item.take_objects(name)) {
    const std::string type = part.take_choice("type", {"input_text", "input_image", "output_text", "text", "refusal"});
    if (type != "input_image") {
      parts.push_back(text_part(part.take_string(type == "refusal" ? "refusal" : "text")));
    } else if (part.has("file_id")) {
      part.refuse("file_id", "is not supported; give the image as a data URL in image_url");
    } else {
      parts.push_back(image_part(part.take_string("image_url")));
    }
  }
  return parts;
}

void add_message(Fields& item, Conversation& conversation) {
  std::string role = item.take_choice("role", {"user", "assistant", "system", "developer"});
  Parts content = take_content(item, "content");
  if (role != "assistant") {
    conversation.add_message(std::move(role), std::move(content));
    return;
  }
  for (Json& part : content) conversation.add_part(role, std::move(part));
}

void add_items(Json items, Conversation& conversation) {
  int index = 0;
  for (Json& given : items) {
    Fields item(std::move(given), strformat("input[{}]", index++));
    const std::string type =
        item.take_choice("type", {"message", "reasoning", "function_call", "function_call_output"}, "message");
    if (type == "message") {
      add_message(item, conversation);
    } else if (type == "reasoning") {
      // A thought from another server may have only its summary.
      for (Fields& part : item.take_objects(item.peek("content").empty() ? "summary" : "content")) {
        conversation.add_thought(part.take_string("text"));
      }
    } else if (type == "function_call") {
      const std::string id = item.take_string("call_id");
      const std::string name = item.take_string("name");
      conversation.add_call(id, name, item.take_string("arguments", ""));
    } else {
      std::string id = item.take_string("call_id", "");
      conversation.add_result(std::move(id), take_content(item, "output"));
    }
  }
}

// The other types are tools that OpenAI runs itself, or whose input is not JSON.
void check_is_function(Fields& tool) { tool.take_choice("type", {"function"}); }

void read_tools(Fields& fields) {
  Json tools = Json::array();
  for (Fields& tool : fields.take_objects("tools")) {
    check_is_function(tool);
    tools.push_back(function_tool(tool, "parameters"));
  }
  if (!tools.empty()) fields.set("tools", std::move(tools));

  if (!fields.peek("tool_choice").is_object()) return;
  Fields choice = fields.take_object("tool_choice");
  if (choice.take_choice("type", {"function", "allowed_tools"}) == "function") {
    fields.set("tool_choice", named_function(choice.take_string("name")));
    return;
  }
  Json allowed = {{"mode", choice.take_choice("mode", {"auto", "required"}, "auto")}, {"tools", Json::array()}};
  for (Fields& tool : choice.take_objects("tools")) {
    check_is_function(tool);
    allowed["tools"].push_back(named_function(tool.take_string("name")));
  }
  fields.set("tool_choice", {{"type", "allowed_tools"}, {"allowed_tools", std::move(allowed)}});
}

void read_text_format(Fields& fields) {
  constexpr MissingFeature kVerbosity[] = {{"verbosity", R"("medium")", "ask for the length in a message"}};
  Fields text = fields.take_object("text");
  text.drop_neutral(kVerbosity);
  Fields format = text.take_object("format");
  text.check_all_taken();
  if (format.empty()) return;
  Json converted = {{"type", format.take_choice("type", {"text", "json_object", "json_schema"})}};
  if (converted["type"] == "json_schema") {
    if (!format.has("schema")) format.refuse("schema", "is required");
    converted["json_schema"] = std::move(format).release();
  } else {
    format.check_all_taken();
  }
  fields.set("response_format", std::move(converted));
}

void read_reasoning(Fields& fields) {
  constexpr MissingFeature kModes[] = {{"context", R"("auto")"}, {"mode", R"("standard")"}};
  Fields reasoning = fields.take_object("reasoning");
  read_effort(reasoning, "effort", fields);
  reasoning.drop({"summary", "generate_summary"});  // The whole thought is returned anyway.
  reasoning.drop_neutral(kModes);
  reasoning.check_all_taken();
}

// Of the rest that can be included, thoughts are never encrypted and the others belong to OpenAI's own tools.
void read_include(Fields& fields) {
  const Json include = fields.take("include");
  if (!include.is_null() && !include.is_array()) fields.refuse("include", "must be a list");
  if (std::count(include.begin(), include.end(), "message.output_text.logprobs") > 0) fields.set("logprobs", true);
}

Json repeated_settings(const Fields& fields) {
  Json settings = {{"background", false},
                   {"instructions", nullptr},
                   {"max_output_tokens", nullptr},
                   {"metadata", Json::object()},
                   {"parallel_tool_calls", true},
                   {"previous_response_id", nullptr},
                   {"reasoning", {{"effort", nullptr}, {"summary", nullptr}}},
                   {"store", true},
                   {"temperature", nullptr},
                   {"text", {{"format", {{"type", "text"}}}}},
                   {"tool_choice", "auto"},
                   {"top_logprobs", 0},
                   {"top_p", nullptr},
                   {"truncation", "disabled"},
                   {"user", nullptr},
                   {"tools", Json::array()}};
  for (auto& [name, value] : settings.get_ref<Json::object_t&>()) {
    if (fields.has(name)) value = fields.peek(name);
  }
  return settings;
}

// `input` is the text of a list of items, which takes a fraction of the memory that its JSON values would.
void keep_response(ResponseStore& store, const std::string& id, const std::string& input, const Json& output) {
  std::string items = input.substr(0, input.size() - 1);
  for (const Json& item : output) {
    std::string text = dump_json(item);
    items += "," + text;
    store.put(item.at("id").get<std::string>(), std::move(text));
  }
  store.put(id, std::move(items) + "]");
}

}  // namespace

Call read_responses_call(Fields fields, const CallContext& context, ResponseStore& store) {
  ResponsesOptions options{.settings = repeated_settings(fields)};
  fields.drop_neutral(kMissingFromResponses);
  // `max_tool_calls` bounds only OpenAI's own tools. A prompt that is too long is refused under either truncation.
  fields.drop({"max_tool_calls", "stream_options"});
  fields.take_choice("truncation", {"disabled", "auto"}, "disabled");
  const bool stream = fields.take_flag("stream");
  if (const auto limit = fields.take_count("max_output_tokens", 1, INT_MAX)) fields.set("max_tokens", *limit);
  read_tools(fields);
  read_text_format(fields);
  read_reasoning(fields);
  read_include(fields);

  Json earlier = Json::array();
  if (const std::string id = fields.take_string("previous_response_id", ""); !id.empty()) {
    earlier = find_stored(store, id, Json::value_t::array, "previous_response_id", "previous_response_not_found");
  }
  Json input = take_input(fields, store);
  if (earlier.empty() && input.empty()) fields.refuse("input", "is required");
  if (fields.take_flag("store", true)) {
    Json all = earlier;
    all.insert(all.end(), input.begin(), input.end());
    options.keep = [&store, id = context.id, text = dump_json(all)](const Json& output) {
      keep_response(store, id, text, output);
    };
  }

  // Instructions hold for one response, and are not stored.
  Conversation conversation;
  if (std::string instructions = fields.take_string("instructions", ""); !instructions.empty()) {
    conversation.add_message("system", {text_part(std::move(instructions))});
  }
  add_items(std::move(earlier), conversation);
  add_items(std::move(input), conversation);

  Request request = read_request(context.engine, std::move(fields), "messages", std::move(conversation).release());
  options.logprobs = request.logprobs;
  Json& settings = options.settings;
  if (settings["temperature"].is_null()) settings["temperature"] = request.settings.sampling.temperature;
  if (settings["top_p"].is_null()) settings["top_p"] = request.settings.sampling.top_p;
  return {
      .requests = {std::move(request)}, .stream = stream, .format = make_responses_format(context, std::move(options))};
}

}  // namespace stretto::server
