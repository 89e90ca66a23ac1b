#include "engine/request/request_reader.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/log.h"
#include "base/spelling.h"
#include "decode/method.h"
#include "engine/request/option_table.h"
#include "engine/request/output_constraint.h"

namespace stretto {
namespace {

constexpr const char* kVariables = "chat_template_kwargs";
constexpr std::array kChatOptions = {"enable_thinking", kVariables, "tools", "tool_choice"};

// Together these choose the method, so a request that has one inherits none.
constexpr std::array kMethodOptions = {"generation_mode", "draft_kind", "linear_speculative", "diffusion_turbo"};

const Option* find_option(std::string_view name) {
  const auto found = std::ranges::find(all_options(), name, &Option::name);
  return found == all_options().end() ? nullptr : *found;
}

bool is_set(const Json& fields, std::string_view name) {
  const auto field = fields.find(name);
  if (field == fields.end()) return false;
  const Option* option = find_option(name);
  return !field->is_null() || (option != nullptr && option->takes_null);
}

void reject_unknown_fields(const Json& fields) {
  for (const auto& [name, value] : fields.get_ref<const Json::object_t&>()) {
    if (find_option(name) != nullptr) continue;
    std::vector<std::string> names;
    for (const Option* option : all_options()) names.emplace_back(option->name);
    reject_field(name.substr(0, 80), "unknown option '{}'{}", name.substr(0, 80), suggest_name(name, names));
  }
}

// Returns the options that changed something and apply only to some methods.
std::vector<const Option*> set_options(const JsonRef& fields, Request& request) {
  const int vocab_size = request.model->target.traits().vocab_size;
  std::vector<const Option*> changed;
  for (const Option* option : all_options()) {
    const auto field = fields->find(option->name);
    if (field == fields->end() || (field->is_null() && !option->takes_null)) continue;
    // A null is also how people write "unset", so it is never refused.
    const bool scoped = !option->scope.needs.empty() && !field->is_null();
    const std::optional<Request> before = scoped ? std::optional(request) : std::nullopt;
    option->apply(request, {option->name, *field, option->range, vocab_size, fields});
    if (before && request != *before) changed.push_back(option);
  }
  return changed;
}

void run_step(void (*GroupSteps::*step)(Request&), Request& request) {
  for (const OptionGroup* group : option_groups()) {
    if (group->steps.*step != nullptr) (group->steps.*step)(request);
  }
}

// A variant that the family lacks is passed over here, and then refused by the scope of the option that set it.
const Method& choose_method(const Request& request) {
  const std::vector<std::string_view>& ids = request.model->target.traits().family.methods;
  const std::string_view mode = request.mode.empty() ? find_method(ids.front()).mode : request.mode;
  const Method* chosen = nullptr;
  std::vector<std::string> modes;
  for (const std::string_view id : ids) {
    const Method& method = find_method(id);
    if (method.mode == mode && (chosen == nullptr || method.variant == request.variant)) chosen = &method;
    if (std::ranges::count(modes, method.mode) == 0) modes.emplace_back(method.mode);
  }
  if (chosen == nullptr)
    reject_field("generation_mode", "generation_mode: this model has only {}", join(modes, " and "));
  return *chosen;
}

}  // namespace

RequestReader::RequestReader(const Target& target, const DraftModel* draft_model, const CheckpointDefaults& checkpoint,
                             std::string_view defaults, bool lenient)
    : model_{target, draft_model, checkpoint.max_tokens, checkpoint.stop_strings},
      base_{.model = &model_},
      lenient_(lenient) {
  base_.settings.stop_tokens = checkpoint.stop_tokens;
  base_.settings.sampling.suppressed = checkpoint.suppressed;
  base_.settings.sampling.suppressed_first = checkpoint.suppressed_first;
  base_.input.max_image_cells = checkpoint.max_image_cells;
  try {
    set_options(std::make_shared<Json>(checkpoint.options), base_);
  } catch (const Error& error) {
    fail("the checkpoint's generation defaults: {}", error.what());
  }
  Json given = parse_json(defaults, "the default options", ErrorKind::kInvalidArgument);
  read_output_constraint(read(given).input);
  defaults_ = std::move(given);
}

Request RequestReader::read(Json fields) const {
  if (!fields.is_object()) reject("a request must be a JSON object");
  reject_unknown_fields(fields);
  const std::vector<std::string_view> inherited = inherit_defaults(fields);
  const auto document = std::make_shared<Json>(std::move(fields));

  // Options that the method has no use for are dropped if they may be. Since one may have changed the settings that
  // the method does read, the request then starts again without them.
  while (true) {
    Request request = base_;
    const std::vector<const Option*> unused = apply(document, request);
    if (unused.empty()) {
      run_step(&GroupSteps::finish, request);
      return request;
    }
    for (const Option* option : unused) {
      if (std::ranges::count(inherited, option->name) == 0) {
        if (!lenient_) reject_field(option->name, "{} applies only to {}", option->name, option->scope.needs);
        warn_once(strformat("{} is passed over, since it applies only to {}", option->name, option->scope.needs));
      }
      (*document)[option->name] = nullptr;
    }
  }
}

std::vector<const Option*> RequestReader::apply(const JsonRef& fields, Request& request) const {
  std::vector<const Option*> changed = set_options(fields, request);
  run_step(&GroupSteps::before_method, request);
  request.settings.method = &choose_method(request);
  run_step(&GroupSteps::after_method, request);
  std::erase_if(changed, [&](const Option* option) { return option->scope.holds(request); });
  return changed;
}

// Returns the names of those that were taken. A default is passed over where the request's input has no use for it.
std::vector<std::string_view> RequestReader::inherit_defaults(Json& fields) const {
  if (defaults_.empty()) return {};
  const bool is_chat = is_set(fields, "messages");
  const bool has_method = std::ranges::any_of(kMethodOptions, [&](const char* name) { return is_set(fields, name); });
  const bool has_thinking = member(fields, kVariables).contains("enable_thinking");
  if (member(fields, kVariables).is_object()) {
    for (const auto& [name, value] : member(defaults_, kVariables).items())
      fields[kVariables].emplace(name, Json(value));
  }

  std::vector<std::string_view> inherited;
  for (const auto& [name, value] : defaults_.get_ref<const Json::object_t&>()) {
    if (is_set(fields, name) || (name == "enable_thinking" && has_thinking)) continue;
    if (!is_chat && std::ranges::count(kChatOptions, name) > 0) continue;
    if (has_method && std::ranges::count(kMethodOptions, name) > 0) continue;
    fields[name] = value;
    inherited.push_back(name);
  }
  return inherited;
}

}  // namespace stretto
