// The JSON value of one option, read with errors that name the option, the value and what was expected.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json_ref.h"
#include "base/token.h"

namespace stretto {

// Null if there is none, or if `object` is not an object.
const Json& member(const Json& object, std::string_view key);

struct NumberRange {
  double min = 0;
  double max = 0;

  std::string text() const;  // "0 to 1", "at least 1".
};

class OptionValue {
 public:
  OptionValue(std::string_view name, const Json& value, NumberRange range, int vocab_size, JsonRef document = nullptr)
      : name_(name), value_(value), range_(range), vocab_size_(vocab_size), document_(std::move(document)) {}

  const Json& json() const { return value_; }
  JsonRef shared() const { return {document_, &value_}; }  // For a value that stays JSON, such as a schema.
  bool is_null() const;

  bool boolean() const;
  double number() const;  // Within the option's range, as is an integer, which may be written 16.0 or 1e3.
  int integer() const;
  uint64_t bits() const;  // Any 64-bit integer; a negative one wraps.
  std::string string() const;
  std::vector<std::string> strings() const;  // One or a list, as are tokens.
  std::vector<Token> tokens() const;
  std::vector<std::pair<Token, float>> token_numbers() const;  // {"17": -100}.

  // The items of a list, with this option's range or another; nothing if it is not a list.
  std::vector<OptionValue> items() const;
  OptionValue within(NumberRange range) const { return {name_, value_, range, vocab_size_, document_}; }

  // Case is ignored, and `-` equals `_`. Several names may stand for one value, the first of which is the usual one.
  template <class T>
  T choice(std::initializer_list<std::pair<std::string_view, T>> choices) const {
    const std::string given = folded();
    std::vector<std::string> usual;
    for (const auto* choice = choices.begin(); choice != choices.end(); ++choice) {
      if (choice->first == given) return choice->second;
      if (choice == choices.begin() || choice[-1].second != choice->second) usual.emplace_back(choice->first);
    }
    refuse_choice(usual);
  }

  std::string folded() const;  // As `choice` compares it.

  [[noreturn]] void refuse(std::string_view expected) const;

 private:
  [[noreturn]] void refuse_choice(const std::vector<std::string>& names) const;

  std::string_view name_;
  const Json& value_;
  NumberRange range_;
  int vocab_size_;
  JsonRef document_;
};

}  // namespace stretto
