#include "server/wire/fields.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/format.h"
#include "base/spelling.h"
#include "engine/request/option_table.h"
#include "server/http/http.h"

namespace stretto::server {
namespace {

// The engine looks a field up in linear time.
constexpr size_t kMaxFields = 256;

// Growing an ordered object copies its members, images and all, so there is room for the server's default options.
constexpr size_t kSpareFields = 32;

bool null_is_a_value(std::string_view name) {
  return std::ranges::any_of(all_options(),
                             [name](const Option* option) { return option->takes_null && option->name == name; });
}

}  // namespace

Fields Fields::parse(std::string_view body) {
  Json given = parse_json(body, "the request", ErrorKind::kInvalidArgument);
  if (!given.is_object()) throw HttpError(400, strformat("a request is a JSON object, not this {}", given.type_name()));
  return {std::move(given), ""};
}

Fields::Fields(Json object, std::string path) : path_(std::move(path)) {
  if (object.is_null()) return;
  if (!object.is_object()) throw HttpError(400, strformat("{} must be an object", path_), path_);
  if (object.size() > kMaxFields) {
    throw HttpError(400, strformat("{} has at most {} fields", path_.empty() ? "a request" : path_, kMaxFields), path_);
  }
  for (auto& [name, value] : object.get_ref<Json::object_t&>()) {
    if (!value.is_null() || (path_.empty() && null_is_a_value(name))) members_.emplace(name, std::move(value));
  }
}

const Json& Fields::peek(std::string_view name) const {
  static const Json null;
  const auto found = members_.find(name);
  return found != members_.end() ? found->second : null;
}

Json Fields::take(std::string_view name) {
  const auto found = members_.find(name);
  return found != members_.end() ? std::move(members_.extract(found).mapped()) : Json();
}

bool Fields::take_flag(std::string_view name, bool fallback) {
  const Json value = take(name);
  if (value.is_null()) return fallback;
  if (!value.is_boolean()) refuse(name, "must be true or false");
  return value.get<bool>();
}

std::optional<int> Fields::take_count(std::string_view name, int least, int most) {
  const Json value = take(name);
  if (value.is_null()) return std::nullopt;
  // Clients also write 16.0 and 1e3.
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number != std::floor(number) || number < least || number > most) {
    refuse(name, strformat("must be a whole number from {} to {}", least, most));
  }
  return static_cast<int>(number);
}

std::string Fields::take_string(std::string_view name, std::optional<std::string_view> fallback) {
  Json value = take(name);
  if (value.is_null() && fallback) return std::string(*fallback);
  if (!value.is_string()) refuse(name, value.is_null() ? "is required" : "must be a string");
  return std::move(value.get_ref<std::string&>());
}

std::string Fields::take_choice(std::string_view name, std::initializer_list<std::string_view> choices,
                                std::optional<std::string_view> fallback) {
  if (!has(name) && fallback) return std::string(*fallback);
  std::string value = take_string(name);
  if (std::ranges::count(choices, value) == 0) {
    const std::vector<std::string> names(choices.begin(), choices.end());
    refuse(name, strformat("is '{:.40}', but this server takes only {}", value, join(names, ", ")));
  }
  return value;
}

Fields Fields::take_object(std::string_view name) { return {take(name), path_of(name)}; }

std::vector<Fields> Fields::take_objects(std::string_view name) {
  Json list = take(name);
  if (!list.is_null() && !list.is_array()) refuse(name, "must be a list");
  std::vector<Fields> objects;
  for (Json& item : list) {
    std::string path = strformat("{}[{}]", path_of(name), objects.size());
    // Refusing these here keeps a long list of nothing from growing many times over in memory.
    if (item.empty()) throw HttpError(400, strformat("{} is empty", path), path);
    objects.emplace_back(std::move(item), std::move(path));
  }
  return objects;
}

void Fields::drop(std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) take(name);
}

void Fields::drop_neutral(std::span<const MissingFeature> features) {
  for (const MissingFeature& feature : features) {
    const Json value = take(feature.field);
    if (value.is_null() || (!feature.neutral.empty() && value == parse_json(feature.neutral, feature.field))) continue;
    refuse(feature.field, strformat("is not supported{}{}{}{}", feature.neutral.empty() ? "" : " unless it is ",
                                    feature.neutral, feature.advice.empty() ? "" : "; ", feature.advice));
  }
}

void Fields::check_all_taken() const {
  if (!members_.empty()) refuse(members_.begin()->first, "is not known");
}

void Fields::set(std::string_view name, Json value) { members_.insert_or_assign(std::string(name), std::move(value)); }
void Fields::set_default(std::string_view name, Json value) { members_.emplace(name, std::move(value)); }

void Fields::rename(std::string_view from, std::string_view to) {
  if (has(from)) set(to, take(from));
}

void Fields::refuse(std::string_view name, std::string_view problem) const {
  const std::string path = path_of(name);
  throw HttpError(400, strformat("{} {}", path, problem), path);
}

Json Fields::release() && {
  Json::object_t object;
  object.reserve(members_.size() + kSpareFields);
  for (auto& [name, value] : members_) object.emplace_back(name, std::move(value));
  return object;
}

std::string Fields::path_of(std::string_view name) const {
  return strformat("{}{}{:.200}", path_, path_.empty() ? "" : ".", name);
}

}  // namespace stretto::server
