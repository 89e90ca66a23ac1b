#include "engine/request/option_table.h"

#include <array>

#include "base/format.h"
#include "decode/speculative/speculation.h"

namespace stretto {
namespace {

constexpr std::array kGroups = {&kReplyOptions,     &kPromptOptions, &kSamplingOptions, &kSpeculationOptions,
                                &kGivenTextOptions, &kMaskedOptions, &kCanvasOptions,   &kTurboOptions};

std::vector<OptionInfo> describe_options() {
  std::vector<OptionInfo> infos;
  for (const OptionGroup* group : kGroups) {
    for (const Option& option : group->options) {
      std::string help(option.help);
      if (!option.scope.needs.empty()) help += strformat(" For {}.", option.scope.needs);
      infos.push_back({std::string(option.name), option.type, std::string(group->title), std::string(option.fallback),
                       option.range.max != 0 ? option.range.text() : "", help});
    }
  }
  return infos;
}

std::vector<const Option*> list_options() {
  std::vector<const Option*> options;
  for (const auto part : {&OptionGroup::options, &OptionGroup::unlisted}) {
    for (const OptionGroup* group : kGroups) {
      for (const Option& option : group->*part) options.push_back(&option);
    }
  }
  return options;
}

}  // namespace

bool decodes_token_by_token(const Request& request) { return is(request, kAutoregressive); }

std::span<const OptionGroup* const> option_groups() { return kGroups; }

std::span<const Option* const> all_options() {
  static const std::vector<const Option*> options = list_options();
  return options;
}

const std::vector<OptionInfo>& request_options() {
  static const std::vector<OptionInfo> infos = describe_options();
  return infos;
}

}  // namespace stretto
