#include "text/reply/call_reader.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "base/ascii.h"
#include "base/json.h"
#include "base/json_ref.h"
#include "text/reply/argument_types.h"

namespace stretto::reply {
namespace {

constexpr size_t kAbsent = std::string_view::npos;
constexpr std::string_view kParameterOpen = "<parameter=";
constexpr std::string_view kParameterClose = "</parameter>";
constexpr std::string_view kFunctionClose = "</function>";

std::optional<ToolCall> make_call(std::string_view name, const std::optional<std::string>& arguments) {
  name = trim(name);
  if (name.empty() || name.find_first_of("\r\n<>{}\xFF") != kAbsent || !arguments || !arguments->starts_with('{'))
    return {};
  return ToolCall{std::string(name), *arguments};
}

// After the opening brace. A member that has no place in a call may be a misplaced argument, so it spoils the call.
std::optional<ToolCall> read_json(LooseJson& text, CallEnd end) {
  const std::optional<Members> members = text.members(/*may_be_open=*/end != CallEnd::kCut);
  if (!members) return std::nullopt;
  std::optional<std::string> name, arguments;
  for (const auto& [key, value] : *members) {
    if (key == "name" && !name && value.starts_with('"')) {
      name = parse_json(value, "a name").get<std::string>();
    } else if ((key == "arguments" || key == "parameters") && !arguments) {
      arguments = value == "null" || value == "\"\"" ? "{}" : value;
    } else if (key != "id" && key != "type") {
      return std::nullopt;
    }
  }
  if (arguments && arguments->starts_with('"')) {  // As in OpenAI's API, they are JSON inside a string.
    const auto inner = parse_json(*arguments, "arguments").get<std::string>();
    LooseJson reader(inner);
    arguments = reader.value();
    if (!arguments || !reader.at_end()) return std::nullopt;
  }
  return make_call(name.value_or(""), arguments.value_or("{}"));
}

bool is_next(std::string_view text, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return LooseJson(text).accept(prefix); });
}

// A value may itself hold tags. It ends at a </parameter> that closes none of those, and that another parameter or the
// end of the function follows.
size_t closed_value_size(std::string_view text, CallEnd end) {
  int depth = 0;
  for (size_t at = text.find('<'); at != kAbsent; at = text.find('<', at + 1)) {
    depth += text.substr(at).starts_with(kParameterOpen) ? 1 : 0;
    if (!text.substr(at).starts_with(kParameterClose)) continue;
    const std::string_view after = text.substr(at + kParameterClose.size());
    const bool is_last = end != CallEnd::kCut && trim(after).empty();
    if (depth == 0 && (is_last || is_next(after, {kParameterOpen, kFunctionClose}))) return at;
    depth = std::max(depth - 1, 0);
  }
  return kAbsent;
}

}  // namespace

CallReader::CallReader(const Json& tools, ReplySyntax syntax) : syntax_(std::move(syntax)) {
  for (const Json& tool : tools) {
    const Json& function = tool.contains("function") ? tool["function"] : tool;
    if (!function.contains("name") || !function["name"].is_string()) continue;
    parameters_[function["name"].get<std::string>()] = std::make_shared<Json>(function.value("parameters", Json()));
  }
}

// For tags that do not pair up: the value ends at the first tag that can only be meant as the call's own.
size_t CallReader::unclosed_value_size(std::string_view text, const Json& parameters) const {
  for (size_t at = text.find('<'); at != kAbsent; at = text.find('<', at + 1)) {
    LooseJson tag(text.substr(at));
    if (tag.accept(kParameterOpen)) {
      const bool starts_line = at > 0 && text[at - 1] == '\n';
      if (starts_line && declares_parameter(parameters, tag.take_until(">").value_or(""))) return at;
    } else if (tag.accept(kParameterClose)) {
      if (tag.at_end() || is_next(tag.rest, {kParameterOpen, kFunctionClose, syntax_.call_close})) return at;
    } else if (tag.accept(kFunctionClose)) {
      if (tag.at_end() || tag.accept(syntax_.call_close)) return at;
    } else if (tag.accept(syntax_.call_close) && tag.at_end()) {
      return at;
    }
  }
  return kAbsent;
}

// After "<function=".
std::optional<ToolCall> CallReader::read_xml(LooseJson& text, CallEnd end) const {
  const std::string_view name = trim(text.take_until(">").value_or(""));
  const auto tool = parameters_.find(name);
  const Json& parameters = or_null(tool != parameters_.end() ? tool->second : nullptr);
  Members members;
  while (text.accept(kParameterOpen)) {
    const std::string_view key = trim(text.take_until(">").value_or(""));
    if (key.empty()) return std::nullopt;
    const size_t size =
        end == CallEnd::kReply ? unclosed_value_size(text.rest, parameters) : closed_value_size(text.rest, end);
    text.ended_in_string = size == kAbsent;
    if (size == kAbsent) return std::nullopt;
    std::string_view value = text.rest.substr(0, size);
    text.rest.remove_prefix(size);
    text.accept(kParameterClose);
    if (value.starts_with('\n')) value.remove_prefix(1);
    if (value.ends_with('\n')) value.remove_suffix(1);
    members.emplace_back(key, typed_argument(parameters, key, value));
  }
  const bool may_be_open = end != CallEnd::kCut && (text.at_end() || is_next(text.rest, {syntax_.call_close}));
  return text.accept(kFunctionClose) || may_be_open ? make_call(name, json_object(members)) : std::nullopt;
}

std::optional<ToolCall> CallReader::read_one(LooseJson& text, CallEnd end) const {
  if (text.accept("{")) return read_json(text, end);
  if (text.accept("<function=")) return read_xml(text, end);
  if (text.accept("call:")) {
    const std::optional<std::string_view> name = text.take_until("{");
    const std::optional<Members> members = text.members(/*may_be_open=*/end != CallEnd::kCut);
    return name && members ? make_call(*name, json_object(*members)) : std::nullopt;
  }
  const std::optional<std::string_view> head =
      syntax_.arguments_open.empty() ? std::nullopt : text.take_until(syntax_.arguments_open);
  return head ? make_call(head->substr(0, head->find('[')), text.value()) : std::nullopt;  // An id may follow the name.
}

// What may stand around calls carries no meaning: a list's punctuation, a code fence, or a brace too many.
std::optional<std::vector<ToolCall>> CallReader::read_all(LooseJson& text, CallEnd end) const {
  const std::initializer_list<std::string_view> fillers = {
      syntax_.call_open, syntax_.call_close, "```json", "```", "[", "]", ",", ";", "}"};
  std::vector<ToolCall> calls;
  while (!text.at_end()) {
    if (std::ranges::any_of(fillers, [&](std::string_view filler) { return text.accept(filler); })) continue;
    std::optional<ToolCall> call = read_one(text, end);
    if (!call) return std::nullopt;
    calls.push_back(std::move(*call));
  }
  return calls;
}

CallReader::Reading CallReader::read(std::string_view body, CallEnd end) const {
  LooseJson text(body);
  std::optional<std::vector<ToolCall>> calls = read_all(text, std::min(end, CallEnd::kMarker));
  if (!calls && end == CallEnd::kReply) calls = read_all(text = LooseJson(body), end);
  return {calls.value_or(std::vector<ToolCall>()), text.ended_in_string};
}

bool CallReader::may_begin(std::string_view body, bool has_marker) const {
  body.remove_prefix(std::min(body.find_first_not_of(has_marker ? kBlanks : " \t\r\n[{\"'"), body.size()));
  const auto agrees = [&](std::string_view start) { return start.starts_with(body) || body.starts_with(start); };
  if (!has_marker) return agrees("name") || agrees("type") || agrees("parameters") || agrees("arguments");
  return syntax_.form == CallForm::kMistral || agrees("{") || agrees("[") || agrees("```") || agrees("<function=") ||
         agrees("call:");
}

}  // namespace stretto::reply
