#include "text/reply/call_reader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/json.h"
#include "text/reply/lexer.h"

namespace stretto::reply {
namespace {

constexpr size_t kAbsent = std::string_view::npos;

// In the order of kTypeNames.
enum JsonType : uint8_t {
  kString = 1,
  kInteger = 2,
  kNumber = 4,
  kBoolean = 8,
  kNull = 16,
  kArray = 32,
  kObject = 64,
  kAnyType = 127,
};
constexpr std::array<std::string_view, 7> kTypeNames = {"string", "integer", "number", "boolean",
                                                        "null",   "array",   "object"};

// The schema types that a value satisfies.
unsigned types_of_value(const Json& value) {
  if (value.is_number()) return std::trunc(value.get<double>()) == value.get<double>() ? kInteger | kNumber : kNumber;
  if (value.is_string()) return kString;
  if (value.is_boolean()) return kBoolean;
  if (value.is_null()) return kNull;
  return value.is_array() ? kArray : kObject;
}

unsigned type_named(const Json& name) {
  if (!name.is_string()) return kAnyType;
  const auto found = std::ranges::find(kTypeNames, name.get_ref<const std::string&>());
  return found == kTypeNames.end() ? unsigned{kAnyType} : 1U << (found - kTypeNames.begin());
}

const Json* member(const Json* object, const char* key) {
  return object != nullptr && object->contains(key) ? &object->at(key) : nullptr;
}

unsigned types_of_schema(const Json& schema) {
  // Iterating over a value that is not a container visits that value.
  const auto any_of = [](const Json& choices, unsigned (*types_of_choice)(const Json&)) {
    unsigned types = 0;
    for (const Json& choice : choices) types |= types_of_choice(choice);
    return types;
  };
  if (const Json* type = member(&schema, "type")) return any_of(*type, type_named);
  if (const Json* values = member(&schema, "enum")) return any_of(*values, types_of_value);
  if (const Json* value = member(&schema, "const")) return types_of_value(*value);
  for (const char* key : {"anyOf", "oneOf", "allOf"}) {
    if (const Json* schemas = member(&schema, key)) return any_of(*schemas, types_of_schema);
  }
  return kAnyType;
}

void skip(std::string_view& text, std::string_view bytes) {
  text.remove_prefix(std::min(text.find_first_not_of(bytes), text.size()));
}

// Consumes `prefix` if it is next after white space.
bool accept(std::string_view& text, std::string_view prefix) {
  skip(text, kBlanks);
  if (prefix.empty() || !text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// Consumes up to and including `end`, and returns what came before it.
std::optional<std::string_view> take_until(std::string_view& text, std::string_view end) {
  const size_t at = text.find(end);
  if (at == kAbsent) return std::nullopt;
  const std::string_view taken = text.substr(0, at);
  text.remove_prefix(at + end.size());
  return taken;
}

std::string_view take(std::string_view& text, size_t size) {
  const std::string_view taken = text.substr(0, size);
  text.remove_prefix(taken.size());
  return taken;
}

// The length of the JSON string that `text` begins with; more than the text's if it is not closed.
size_t json_string_size(std::string_view text) {
  size_t at = 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return at + 1;
}

std::string quote(std::string_view text) { return dump_json(std::string(text)); }

// Templates print these three values as Python does, and models imitate them.
std::string_view from_python(std::string_view word) {
  return word == "True" ? "true" : word == "False" ? "false" : word == "None" ? "null" : word;
}

std::optional<Json> try_parse(std::string_view text) {
  if (text.find('\0') != kAbsent) return std::nullopt;  // The JSON library would take it for the end.
  try {
    return parse_json(text, "a tool call");
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<ToolCall> make_call(std::string_view name, const std::optional<Json>& arguments) {
  if (name.empty() || name.find_first_of("\r\n<>{}") != kAbsent || !arguments || !arguments->is_object()) return {};
  return ToolCall{std::string(name), dump_json(*arguments)};
}

std::optional<ToolCall> read_json(std::string_view& text) {
  size_t size = 1;
  for (int depth = 1; depth > 0 && size < text.size();) {
    depth += (text[size] == '{') - (text[size] == '}');
    size += text[size] == '"' ? json_string_size(text.substr(size)) : 1;
  }
  const std::optional<Json> call = try_parse(take(text, size));
  if (!call) return std::nullopt;
  const Json* name = member(&*call, "name");
  const Json* arguments = member(&*call, call->contains("arguments") ? "arguments" : "parameters");
  if (name == nullptr || !name->is_string()) return std::nullopt;
  const auto& tool = name->get_ref<const std::string&>();
  // With no arguments, any other member would be lost.
  if (arguments == nullptr) return call->size() == 1 ? make_call(tool, Json::object()) : std::nullopt;
  if (arguments->is_string()) return make_call(tool, try_parse(arguments->get_ref<const std::string&>()));
  return make_call(tool, *arguments);
}

// A value may itself hold "</parameter>": it ends at the one that another parameter or the function's end follows.
std::optional<std::string_view> take_xml_value(std::string_view& text) {
  constexpr std::string_view kClose = "</parameter>";
  for (size_t at = 0; (at = text.find(kClose, at)) != kAbsent; at += kClose.size()) {
    std::string_view after = text.substr(at + kClose.size());
    if (!accept(after, "<parameter=") && !accept(after, "</function>")) continue;
    std::string_view value = take(text, at + kClose.size()).substr(0, at);
    if (value.starts_with('\n')) value.remove_prefix(1);
    if (value.ends_with('\n')) value.remove_suffix(1);
    return value;
  }
  return std::nullopt;
}

// The XML form does not quote strings, so only the schema tells 42 from "42".
std::string to_json_value(std::string_view text, unsigned types) {
  if (types == kString) return quote(text);
  const std::optional<Json> value = try_parse(from_python(trim(text)));
  return value && (types_of_value(*value) & types & ~kString) != 0 ? dump_json(*value) : quote(text);
}

}  // namespace

CallReader::CallReader(const Json& tools, std::string string_quote) : string_quote_(std::move(string_quote)) {
  for (const Json& tool : tools) {
    const Json* function = tool.contains("function") ? member(&tool, "function") : &tool;
    const Json* name = member(function, "name");
    if (name == nullptr || !name->is_string()) continue;
    ByName<unsigned>& parameters = tools_[name->get_ref<const std::string&>()];
    const Json* properties = member(member(function, "parameters"), "properties");
    if (properties == nullptr || !properties->is_object()) continue;
    for (const auto& [key, schema] : properties->get_ref<const Json::object_t&>())
      parameters[key] = types_of_schema(schema);
  }
}

unsigned CallReader::types_of(std::string_view tool, std::string_view parameter) const {
  const auto parameters = tools_.find(tool);
  if (parameters == tools_.end()) return kAnyType;
  const auto types = parameters->second.find(parameter);
  return types == parameters->second.end() ? unsigned{kAnyType} : types->second;
}

std::optional<ToolCall> CallReader::read_xml(std::string_view& text) const {
  const std::optional<std::string_view> name = take_until(text, ">");
  if (!name) return std::nullopt;
  std::string json = "{";
  while (accept(text, "<parameter=")) {
    const std::optional<std::string_view> key = take_until(text, ">");
    const std::optional<std::string_view> value = take_xml_value(text);
    if (!key || !value) return std::nullopt;
    if (json.size() > 1) json += ',';
    json += quote(trim(*key)) + ':' + to_json_value(*value, types_of(trim(*name), trim(*key)));
  }
  if (!accept(text, "</function>")) return std::nullopt;
  return make_call(trim(*name), try_parse(json + '}'));
}

// Rewrites the arguments as JSON, and leaves it to the JSON parser to judge their structure.
std::optional<ToolCall> CallReader::read_gemma(std::string_view& text) const {
  constexpr std::string_view kPunctuation = "{}[],:";
  const std::optional<std::string_view> name = take_until(text, "{");
  if (!name) return std::nullopt;
  std::string json = "{";
  for (int depth = 1; depth > 0;) {
    if (accept(text, string_quote_)) {
      const std::optional<std::string_view> value = take_until(text, string_quote_);
      if (!value) return std::nullopt;
      json += quote(*value);
    } else if (text.empty()) {
      return std::nullopt;
    } else if (text[0] == '"') {
      json += take(text, json_string_size(text));
    } else if (kPunctuation.find(text[0]) != kAbsent) {
      depth += (text[0] == '{') - (text[0] == '}');
      json += take(text, 1);
    } else {
      const std::string_view word = trim(take(text, text.find_first_of(kPunctuation)));
      json += text.starts_with(':') ? quote(word) : std::string(from_python(word));
    }
  }
  return make_call(trim(*name), try_parse(json));
}

std::vector<ToolCall> CallReader::read(std::string_view body) const {
  std::vector<ToolCall> calls;
  for (body = trim(body); !body.empty(); skip(body, " \t\r\n;")) {
    std::optional<ToolCall> call;
    if (body.starts_with('{')) {
      call = read_json(body);
    } else if (accept(body, "<function=")) {
      call = read_xml(body);
    } else if (accept(body, "call:")) {
      call = read_gemma(body);
    }
    if (!call) return {};
    calls.push_back(std::move(*call));
  }
  return calls;
}

}  // namespace stretto::reply
