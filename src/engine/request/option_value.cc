#include "engine/request/option_value.h"

#include <charconv>
#include <cmath>
#include <limits>

#include "base/ascii.h"
#include "base/error.h"
#include "base/json.h"
#include "text/utf8.h"

namespace stretto {

const Json& member(const Json& object, std::string_view key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

std::string NumberRange::text() const {
  const bool open = max >= std::numeric_limits<int>::max();
  return open ? strformat("at least {}", min) : strformat("{} to {}", min, max);
}

void OptionValue::refuse(std::string_view expected) const {
  constexpr size_t kMaxShown = 60;
  std::string shown = dump_json(value_);
  if (shown.size() > kMaxShown) shown = shown.substr(0, valid_utf8_size(shown.substr(0, kMaxShown))) + "...";
  reject_field(name_, "{} is {}; expected {}", name_, shown, expected);
}

void OptionValue::refuse_choice(const std::vector<std::string>& names) const { refuse("one of " + join(names, ", ")); }

bool OptionValue::is_null() const { return value_.is_null(); }

bool OptionValue::boolean() const {
  if (!value_.is_boolean()) refuse("true or false");
  return value_.get<bool>();
}

double OptionValue::number() const {
  const double number = value_.is_number() ? value_.get<double>() : NAN;
  if (!(number >= range_.min && number <= range_.max)) {
    refuse("a number: " + range_.text());
  }
  return number;
}

int OptionValue::integer() const {
  const double number = value_.is_number() ? value_.get<double>() : NAN;
  if (!(number >= range_.min && number <= range_.max) || number != std::floor(number)) {
    refuse("a whole number: " + range_.text());
  }
  return static_cast<int>(number);
}

uint64_t OptionValue::bits() const {
  if (value_.is_number_integer()) return value_.get<uint64_t>();
  const double number = value_.is_number() ? value_.get<double>() : NAN;
  if (!(std::abs(number) <= 0x1p53) || number != std::floor(number)) refuse("a whole number of at most 64 bits");
  return static_cast<uint64_t>(static_cast<int64_t>(number));
}

std::string OptionValue::string() const {
  if (!value_.is_string()) refuse("a string");
  return value_.get<std::string>();
}

std::string OptionValue::folded() const {
  std::string text = value_.is_string() ? lower_case(value_.get_ref<const std::string&>()) : "";
  std::ranges::replace(text, '-', '_');
  return text;
}

std::vector<OptionValue> OptionValue::items() const {
  std::vector<OptionValue> items;
  if (!value_.is_array()) return items;
  for (const Json& item : value_) items.emplace_back(name_, item, range_, vocab_size_, document_);
  return items;
}

std::vector<std::string> OptionValue::strings() const {
  if (!value_.is_array()) return {string()};
  std::vector<std::string> strings;
  for (const OptionValue& item : items()) strings.push_back(item.string());
  return strings;
}

std::vector<Token> OptionValue::tokens() const {
  const OptionValue ids = within({0, vocab_size_ - 1.0});
  if (!value_.is_array()) return {ids.integer()};
  std::vector<Token> tokens;
  for (const OptionValue& item : ids.items()) tokens.push_back(item.integer());
  return tokens;
}

std::vector<std::pair<Token, float>> OptionValue::token_numbers() const {
  const std::string expected = strformat("an object from token ids (0 to {}) to numbers", vocab_size_ - 1);
  if (!value_.is_object()) refuse(expected);
  std::vector<std::pair<Token, float>> pairs;
  for (const auto& [key, number] : value_.get_ref<const Json::object_t&>()) {
    Token token = kNoToken;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, token).ptr != end || token < 0 || token >= vocab_size_) refuse(expected);
    pairs.emplace_back(token, OptionValue(name_, number, range_, vocab_size_).number());
  }
  std::ranges::sort(pairs);
  return pairs;
}

}  // namespace stretto
