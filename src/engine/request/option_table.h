// Every request option, declared once. Flags, JSON fields, validation and the reference page all come from here.
#pragma once

#include <span>
#include <string_view>

#include "engine/request/option_value.h"
#include "engine/request/request.h"
#include "stretto/options.h"

namespace stretto {

// The requests that an option has an effect on. Any other request may only give it its default value.
struct OptionScope {
  std::string_view needs;  // Completes "applies only to".
  bool (*holds)(const Request&);
};

struct Option {
  std::string_view name;
  OptionType type;
  std::string_view fallback;
  NumberRange range;  // Of numbers, if `max` is set.
  OptionScope scope;
  std::string_view help;
  void (*apply)(Request&, const OptionValue&);
  bool takes_null = false;  // Otherwise a null leaves it unset.
};

struct OptionGroup {
  std::string_view title;  // Empty for other spellings of listed options, and for options that have no effect.
  std::span<const Option> options;
};

// In the order in which they are applied.
std::span<const OptionGroup> option_groups();

}  // namespace stretto
