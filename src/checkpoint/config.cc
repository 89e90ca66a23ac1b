#include "checkpoint/config.h"

#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/json.h"
#include "base/python_json.h"
#include "base/text_file.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

constexpr int kMaxDimension = 1 << 24;

const Json* member(const Json& object, std::string_view key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

// Each `convert` returns what was expected if the value is something else, and else null.
const char* convert(const Json& value, bool& out) {
  if (!value.is_boolean()) return "true or false";
  out = value.get<bool>();
  return nullptr;
}

const char* convert(const Json& value, double& out) {
  if (!value.is_number()) return "a number";
  out = value.get<double>();
  return nullptr;
}

const char* convert(const Json& value, int& out) {
  double number = 0;
  if (convert(value, number) || number != std::floor(number)) return "an integer";
  if (std::fabs(number) > std::numeric_limits<int>::max()) return "an integer of at most 32 bits";
  out = static_cast<int>(number);
  return nullptr;
}

const char* convert(const Json& value, std::string& out) {
  if (!value.is_string()) return "a string";
  out = value.get<std::string>();
  return nullptr;
}

template <class T>
const char* convert(const Json& value, std::vector<T>& out) {
  constexpr bool kIntegers = std::is_same_v<T, int>;
  const char* expected = kIntegers                   ? "an integer or a list of integers"
                         : std::is_same_v<T, double> ? "a list of numbers"
                                                     : "a list of strings";
  if (!value.is_array()) return kIntegers && !convert(value, out.emplace_back()) ? nullptr : expected;
  for (const Json& item : value) {
    if (convert(item, out.emplace_back())) return expected;
  }
  return nullptr;
}

[[noreturn]] void fail_value(const Config& config, std::string_view key, std::string_view expected) {
  fail("{}: {} is {}, but must be {}", config.name(), printable(key), printable(dump_json(*member(config.json(), key))),
       expected);
}

}  // namespace

Config::Config() : json_(std::make_shared<const Json>(Json::object())) {}

Config::Config(Json object, std::string name)
    : json_(std::make_shared<const Json>(std::move(object))), name_(std::move(name)) {}

Config Config::load(const std::filesystem::path& file) { return parse(read_text_file(file), file.filename()); }

Config Config::parse(std::string_view text, std::string name) {
  Json object = parse_python_object(text, name);
  return {std::move(object), std::move(name)};
}

bool Config::has(std::string_view key) const { return member(*json_, key) != nullptr; }

bool Config::is_null(std::string_view key) const { return json_->contains(key) && !has(key); }

template <class T>
std::optional<T> Config::find(std::string_view key) const {
  const Json* value = member(*json_, key);
  if (value == nullptr) return std::nullopt;
  T result{};
  if (const char* expected = convert(*value, result)) fail_value(*this, key, expected);
  return result;
}

template <class T>
T Config::get(std::string_view key) const {
  std::optional<T> value = find<T>(key);
  if (!value) fail("{} has no {}", name_, key);
  return *std::move(value);
}

int Config::size(std::string_view key) const {
  const int value = get<int>(key);
  if (value < 1 || value > kMaxDimension) fail_value(*this, key, strformat("from 1 to {}", kMaxDimension));
  return value;
}

int Config::size(std::string_view key, int fallback) const { return has(key) ? size(key) : fallback; }

Config Config::child(std::string_view key) const {
  Config config;
  config.name_ = strformat("{}: {}", name_, printable(key));
  if (const Json* value = member(*json_, key)) {
    if (!value->is_object()) fail_value(*this, key, "an object");
    config.json_ = {json_, value};
  }
  return config;
}

#define STRETTO_CONFIG_TYPE(T)                                    \
  template std::optional<T> Config::find(std::string_view) const; \
  template T Config::get(std::string_view) const
STRETTO_CONFIG_TYPE(bool);
STRETTO_CONFIG_TYPE(int);
STRETTO_CONFIG_TYPE(double);
STRETTO_CONFIG_TYPE(std::string);
STRETTO_CONFIG_TYPE(std::vector<int>);
STRETTO_CONFIG_TYPE(std::vector<double>);
STRETTO_CONFIG_TYPE(std::vector<std::string>);

}  // namespace stretto
