#include "text/reply/loose_json.h"

#include <algorithm>
#include <map>

#include "base/ascii.h"
#include "base/format.h"
#include "base/json.h"

namespace stretto::reply {
namespace {

std::string_view from_python(std::string_view word) {
  return word == "True" ? "true" : word == "False" ? "false" : word == "None" ? "null" : word;
}

// Beside an escape that JSON lacks, one such as \n may be a line break or part of C:\new\dir, so the string is refused.
std::optional<std::string> unescape(std::string_view content) {
  std::string json = "\"";
  bool has_unknown_escape = false;
  bool has_doubtful_escape = false;
  for (size_t at = 0; at < content.size(); ++at) {
    const bool is_escaped = content[at] == '\\';
    const char c = content[is_escaped ? ++at : at];
    const bool is_known = std::string_view(R"("\/bfnrtu)").find(c) != std::string_view::npos;
    if (is_escaped && is_known) {
      has_doubtful_escape |= c != '"';
      json += {'\\', c};
      continue;
    }
    if (is_escaped && c != '\'') {
      has_unknown_escape = true;
      json += R"(\\)";
    }
    json += c == '"' || static_cast<unsigned char>(c) < ' ' ? strformat("\\u{:04x}", int{c}) : std::string{c};
  }
  if (has_unknown_escape && has_doubtful_escape) return std::nullopt;
  try {
    return parse_json(json + '"', "a string").get<std::string>();
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

std::string json_string(std::string_view text) { return dump_json(std::string(text)); }

std::optional<std::string> json_object(const Members& members) {
  std::map<std::string_view, std::string_view> seen;
  std::string json = "{";
  for (const auto& [key, value] : members) {
    const auto [entry, is_new] = seen.try_emplace(key, value);
    if (entry->second != value) return std::nullopt;
    if (is_new) json += (json.size() > 1 ? "," : "") + json_string(key) + ':' + value;
  }
  return json + '}';
}

bool LooseJson::at_end() {
  rest.remove_prefix(std::min(rest.find_first_not_of(kBlanks), rest.size()));
  return rest.empty();
}

bool LooseJson::accept(std::string_view prefix) {
  if (at_end() || prefix.empty() || !rest.starts_with(prefix)) return false;
  rest.remove_prefix(prefix.size());
  return true;
}

std::optional<std::string_view> LooseJson::take_until(std::string_view end) {
  const size_t at = rest.find(end);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view taken = rest.substr(0, at);
  rest.remove_prefix(at + end.size());
  return taken;
}

bool LooseJson::at_string() { return !at_end() && (rest[0] == '"' || rest[0] == '\'' || rest[0] == kQuoteMark); }

std::optional<std::string> LooseJson::string() {
  const char quote = rest[0];
  size_t end = 1;
  while (end < rest.size() && rest[end] != quote) end += rest[end] == '\\' && quote != kQuoteMark ? 2 : 1;
  ended_in_string = end >= rest.size();
  if (ended_in_string) return std::nullopt;
  const std::string_view content = rest.substr(1, end - 1);
  rest.remove_prefix(end + 1);
  return quote == kQuoteMark ? std::string(content) : unescape(content);
}

std::optional<std::string> LooseJson::array(int depth) {
  std::string json = "[";
  while (!accept("]")) {
    const std::optional<std::string> item = value(depth);
    if (!item || (!accept(",") && !rest.starts_with(']'))) return std::nullopt;
    json += (json.size() > 1 ? "," : "") + *item;
  }
  return json + ']';
}

std::optional<Members> LooseJson::members(bool may_be_open, int depth) {
  Members found;
  while (!accept("}")) {
    std::optional<std::string> key;
    if (at_string()) {
      key = string();
    } else if (const size_t size = rest.find_first_of("{}[],:\"\xFF"); size != std::string_view::npos && size > 0) {
      key = trim(rest.substr(0, size));
      rest.remove_prefix(size);
    }
    const std::optional<std::string> held = key && accept(":") ? value(depth) : std::nullopt;
    if (!key || !held) return std::nullopt;
    found.emplace_back(*key, *held);
    if (may_be_open && at_end()) break;
    if (!accept(",") && !rest.starts_with('}')) return std::nullopt;
  }
  return found;
}

std::optional<std::string> LooseJson::value(int depth) {
  if (depth >= kMaxJsonDepth - 1) return std::nullopt;
  if (accept("[")) return array(depth + 1);
  if (accept("{")) {
    const std::optional<Members> inner = members(/*may_be_open=*/false, depth + 1);
    return inner ? json_object(*inner) : std::nullopt;
  }
  if (at_string()) {
    const std::optional<std::string> text = string();
    return text ? std::optional(json_string(*text)) : std::nullopt;
  }
  const std::string_view word = rest.substr(0, rest.find_first_of("{}[], \t\r\n"));
  rest.remove_prefix(word.size());
  const bool is_valid = word.find('\0') == std::string_view::npos && Json::accept(from_python(word));
  return is_valid ? std::optional(std::string(from_python(word))) : std::nullopt;
}

}  // namespace stretto::reply
