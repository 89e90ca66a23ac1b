// Every request option, declared once. Flags, JSON fields, validation and the reference page all come from here.
// The rows are in the *_options.cc files beside this one.
#pragma once

#include <limits>
#include <span>
#include <string_view>

#include "engine/request/option_value.h"
#include "engine/request/request.h"
#include "stretto/options.h"

namespace stretto {

struct Prompt;
struct TextFiles;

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

// What a group does besides setting fields, in this order. Each may be null.
struct GroupSteps {
  void (*before_method)(Request&) = nullptr;  // Once all options are set.
  void (*after_method)(Request&) = nullptr;   // Once `settings.method` is chosen.
  void (*finish)(Request&) = nullptr;         // Once every option is known to be within its scope.

  // While the request is prepared, once its prompt is tokenized: for work that needs the tokenizer.
  void (*prepare)(const TextFiles&, Request&, Prompt&) = nullptr;
};

struct OptionGroup {
  std::string_view title;
  std::span<const Option> options;
  std::span<const Option> unlisted;  // Other spellings of listed options, and options that have no effect.
  GroupSteps steps;
};

extern const OptionGroup kReplyOptions, kPromptOptions, kSamplingOptions, kSpeculationOptions, kGivenTextOptions,
    kMaskedOptions, kCanvasOptions, kTurboOptions;

std::span<const OptionGroup* const> option_groups();

// In the order in which they are applied: the listed ones, and then the others.
std::span<const Option* const> all_options();

// For the rows.

inline constexpr double kNoMax = std::numeric_limits<int>::max();
inline constexpr NumberRange kShare{0, 1};
inline constexpr NumberRange kFromZero{0, kNoMax};
inline constexpr NumberRange kFromOne{1, kNoMax};

inline bool is(const Request& request, const Method& method) { return request.settings.method == &method; }
bool decodes_token_by_token(const Request& request);

inline constexpr OptionScope kAll{"", [](const Request&) { return true; }};
inline constexpr OptionScope kTokenByToken{"plain and speculative decoding", decodes_token_by_token};

}  // namespace stretto
