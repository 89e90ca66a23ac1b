#include "engine/request/request_defaults.h"

#include <algorithm>
#include <array>

#include "engine/request/option_table.h"
#include "engine/request/output_constraint.h"

namespace stretto {
namespace {

constexpr const char* kVariables = "chat_template_kwargs";
constexpr std::array kChatOptions = {"enable_thinking", kVariables, "tools", "tool_choice"};

// Together these choose the method, so a request that has one inherits none.
constexpr std::array kMethodOptions = {"generation_mode", "draft_kind", "linear_speculative", "diffusion_turbo"};

bool is_set(const Json& fields, std::string_view name) {
  const auto field = fields.find(name);
  if (field == fields.end()) return false;
  const auto takes_null = [name](const OptionGroup& group) {
    const auto option = std::ranges::find(group.options, name, &Option::name);
    return option != group.options.end() && option->takes_null;
  };
  return !field->is_null() || std::ranges::any_of(option_groups(), takes_null);
}

}  // namespace

RequestDefaults::RequestDefaults(std::string_view options, const RequestRules& rules)
    : options_(parse_json(options, "the default options", ErrorKind::kInvalidArgument)), rules_(rules) {
  read_request(options_, rules);
  read_output_constraint(options_);
}

void RequestDefaults::fill(Json& fields) const {
  if (options_.empty() || !fields.is_object()) return;
  const bool is_chat = is_set(fields, "messages");
  const bool has_method = std::ranges::any_of(kMethodOptions, [&](const char* name) { return is_set(fields, name); });
  const bool has_thinking = member(fields, kVariables).contains("enable_thinking");
  if (member(fields, kVariables).is_object()) {
    for (const auto& [name, value] : member(options_, kVariables).items())
      fields[kVariables].emplace(name, Json(value));
  }

  std::vector<std::string_view> inherited;
  for (const auto& [name, value] : options_.get_ref<const Json::object_t&>()) {
    if (is_set(fields, name) || (name == "enable_thinking" && has_thinking)) continue;
    if (!is_chat && std::ranges::count(kChatOptions, name) > 0) continue;
    if (has_method && std::ranges::count(kMethodOptions, name) > 0) continue;
    fields[name] = value;
    inherited.push_back(name);
  }
  for (const std::string_view name : inapplicable_options(fields, rules_)) {
    if (std::ranges::count(inherited, name) > 0) fields[name] = nullptr;
  }
}

}  // namespace stretto
