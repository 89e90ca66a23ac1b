#include "text/chat_template.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/python_json.h"
#include "base/text_file.h"
#include "text/jinja/analysis.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/parser.h"

namespace stretto {
namespace {

namespace fs = std::filesystem;
using jinja::Arena;
using jinja::Dict;
using jinja::List;
using jinja::Text;
using jinja::Value;

// Reading a checkpoint.

struct Sources {
  std::optional<std::string> standard;
  std::optional<std::string> tool_use;
};

std::optional<std::string> read_if_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored) ? std::optional(read_text_file(path)) : std::nullopt;
}

Json read_object(const fs::path& path) {
  return parse_python_object(read_if_present(path).value_or("{}"), path.string());
}

const std::string* find_string(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() ? nullptr : found->get_ptr<const std::string*>();
}

// "chat_template" holds one template or a list of {"name", "template"}.
Sources sources_in(const Json& config, const fs::path& path) {
  if (const std::string* source = find_string(config, "chat_template")) return {*source, std::nullopt};
  const auto named = config.find("chat_template");
  if (named == config.end() || named->is_null()) return {};
  if (!named->is_array()) fail("{}: chat_template is neither a string nor a list of named templates", path.string());
  Sources sources;
  for (const Json& entry : *named) {
    const std::string* name = find_string(entry, "name");
    const std::string* source = find_string(entry, "template");
    if (name == nullptr || source == nullptr) fail("{}: a chat template lacks its name or its text", path.string());
    if (*name == "default") sources.standard = *source;
    if (*name == "tool_use") sources.tool_use = *source;
  }
  if (!sources.standard && !named->empty()) fail("{}: no chat template is named 'default'", path.string());
  return sources;
}

// Adds the entries named like `bos_token` that hold a string or an AddedToken object. A name that is added twice
// takes its later value when the template is rendered.
void collect_special_tokens(const Json& config, Json::object_t& tokens) {
  if (!config.is_object()) return;
  for (const auto& [name, entry] : config.get_ref<const Json::object_t&>()) {
    const std::string* text = entry.is_string() ? entry.get_ptr<const std::string*>() : find_string(entry, "content");
    if (text != nullptr && name.ends_with("_token")) tokens.emplace_back(name, *text);
  }
}

Json read_special_tokens(const fs::path& folder, const Json& config) {
  Json::object_t tokens;
  collect_special_tokens(read_object(folder / "special_tokens_map.json"), tokens);
  for (const char* group : {"extra_special_tokens", "model_specific_special_tokens"}) {
    if (const auto found = config.find(group); found != config.end()) collect_special_tokens(*found, tokens);
  }
  collect_special_tokens(config, tokens);
  return tokens;
}

// Handing JSON to a template. Strings are views of the JSON, which outlives the rendering.

Text to_text(Arena& arena, const std::string& string, bool untrusted) {
  return untrusted ? Text::untrusted(arena, string) : Text(string);
}

Value to_value(Arena& arena, const Json& json, bool untrusted) {
  const Arena::Level level(arena);
  if (json.is_string()) return to_text(arena, json.get_ref<const std::string&>(), untrusted);
  if (json.is_boolean()) return Value::of_bool(json.get<bool>());
  if (json.is_number_float()) return Value::of_float(json.get<double>());
  if (json.is_number_unsigned() && json.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
    return Value::of_huge_int(json.get<uint64_t>());
  }
  if (json.is_number()) return Value::of_int(json.get<int64_t>());
  if (json.is_array()) {
    List items = List::with_capacity(arena, json.size());
    for (const Json& item : json) items.append(arena, to_value(arena, item, untrusted));
    return items;
  }
  if (!json.is_object()) return {};
  Dict& dict = Dict::make(arena, json.size());
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
    dict.set(to_text(arena, key, untrusted), to_value(arena, item, untrusted));
  }
  return dict;
}

// Such a role stays trusted, because templates build control tokens from it: '<|' + role + '|>'.
bool is_plain_word(std::string_view role) {
  return std::ranges::all_of(role, [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; });
}

// As transformers prepares a message: without its null fields, and with its reasoning under the names templates read.
Value to_message(Arena& arena, const Json& json) {
  if (!json.is_object()) reject("a message must be an object, found {}", json.type_name());
  const std::string* role = find_string(json, "role");
  const bool untrusted = role == nullptr || (*role != "system" && *role != "developer" && *role != "assistant");
  std::optional<Value> reasoning;
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    const auto found = json.find(name);
    if (!reasoning && found != json.end() && !found->is_null()) reasoning = to_value(arena, *found, untrusted);
  }
  Dict& message = Dict::make(arena, json.size());
  if (reasoning) message.set(Text("thinking"), *reasoning);
  for (const auto& [key, field] : json.get_ref<const Json::object_t&>()) {
    if (field.is_null()) continue;
    const bool is_plain_role = key == "role" && role != nullptr && is_plain_word(*role);
    message.set(to_text(arena, key, untrusted), to_value(arena, field, untrusted && !is_plain_role));
  }
  if (reasoning) message.set(Text("reasoning_content"), *reasoning);
  return message;
}

void add_variables(Arena& arena, const Json& object, Dict& variables) {
  if (object.is_null()) return;
  if (!object.is_object()) reject("chat template variables must be an object, found {}", object.type_name());
  for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
    variables.set(Text(name), to_value(arena, value, false));
  }
}

}  // namespace

struct ChatTemplate::Parts {
  Parts(std::string text, const std::optional<std::string>& tool_use_text, Json tokens)
      : source(std::move(text)),
        special_tokens(std::move(tokens)),
        program(jinja::parse(source)),
        iterates_content(jinja::iterates_content(program)) {
    if (tool_use_text) tool_use_program.emplace(jinja::parse(*tool_use_text));
    source += tool_use_text.value_or("");
  }

  std::string source;
  Json special_tokens;
  jinja::Program program;
  std::optional<jinja::Program> tool_use_program;
  bool iterates_content;
};

std::optional<ChatTemplate> ChatTemplate::load(const fs::path& folder) {
  const fs::path config_path = folder / "tokenizer_config.json";
  const fs::path legacy_path = folder / "chat_template.json";
  const Json config = read_object(config_path);
  Sources sources{read_if_present(folder / "chat_template.jinja"),
                  read_if_present(folder / "additional_chat_templates" / "tool_use.jinja")};
  if (!sources.standard) sources = sources_in(read_object(legacy_path), legacy_path);
  if (!sources.standard) sources = sources_in(config, config_path);
  if (!sources.standard) return std::nullopt;

  return ChatTemplate(
      std::make_shared<Parts>(std::move(*sources.standard), sources.tool_use, read_special_tokens(folder, config)));
}

ChatTemplate ChatTemplate::load_file(const fs::path& file, const fs::path& folder) {
  std::string source = read_text_file(file);
  Json tokens = read_special_tokens(folder, read_object(folder / "tokenizer_config.json"));
  try {
    return ChatTemplate(std::make_shared<Parts>(std::move(source), std::nullopt, std::move(tokens)));
  } catch (const Error& error) {
    throw_error(error.kind(), file.string() + ": " + error.what());
  }
}

ChatTemplate::ChatTemplate(std::string source, const Json& tokenizer_config,
                           const std::optional<std::string>& tool_use) {
  Json::object_t tokens;
  collect_special_tokens(tokenizer_config, tokens);
  parts_ = std::make_shared<Parts>(std::move(source), tool_use, std::move(tokens));
}

ChatTemplate::ChatTemplate(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

MarkedText ChatTemplate::render(const Json& messages, const Json& tools, const Json& variables) const {
  if (!messages.is_array()) reject("messages must be a list, found {}", messages.type_name());
  if (!tools.is_array() && !tools.is_null()) reject("tools must be a list, found {}", tools.type_name());
  Arena arena;
  List conversation;
  for (const Json& message : messages) conversation.append(arena, to_message(arena, message));

  Dict& context = Dict::make(arena);
  context.set(Text("add_generation_prompt"), Value::of_bool(true));
  context.set(Text("documents"), {});
  add_variables(arena, parts_->special_tokens, context);
  add_variables(arena, variables, context);
  context.set(Text("messages"), conversation);
  context.set(Text("tools"), to_value(arena, tools, false));

  const std::optional<jinja::Program>& tool_use = parts_->tool_use_program;
  return jinja::render(tool_use && !tools.is_null() ? *tool_use : parts_->program, arena, context);
}

const std::string& ChatTemplate::source() const { return parts_->source; }

bool ChatTemplate::iterates_content() const { return parts_->iterates_content; }

}  // namespace stretto
